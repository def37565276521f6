// One family and type to a file, so that they compile in parallel.
#include "cuda/attention/tilings.cuh"

template std::span<const attnkit::cuda::Kernel> attnkit::cuda::latent_kernels<attnkit::DType::kBFloat16>();
