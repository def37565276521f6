#include "cuda/runtime/gpu.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <set>

#include "core/numeric.h"
#include "cuda/runtime/architectures.h"
#include "cuda/runtime/multiprocessors.h"

namespace attnkit::cuda {

struct DeviceFacts {
  std::string name;
  int capability = 0;
  int multiprocessors = 0;
  int shared_bytes = 0;
  std::vector<const KernelSet*> kernel_sets;  // that it can run
};

namespace {

// A block's limit on Hopper, on an A100, and on sm_86, sm_89 and sm_120.
constexpr KernelSet kKernelSets[] = {
    {"sm90", 227 << 10, true}, {"sm80", 163 << 10, false}, {"sm80_99k", 99 << 10, false}};

// The system takes this much of a multiprocessor's shared memory for each block.
constexpr int kReservedSharedBytes = 1024;

constinit std::atomic<int> multiprocessor_limit = 0;

// Until the Hopper kernels have passed on a card, a call gets them only if it or this variable names them.
constexpr const char* kCapVariable = "ATTNKIT_CUDA_KERNELS";
constexpr std::string_view kDefaultCap = "sm80";

// The highest set that calls get by themselves. The environment is read once.
const KernelSet* highest_set(const char* operator_name) {
  static const KernelSet* const kHighest = [&] {
    const char* given = std::getenv(kCapVariable);  // NOLINT(concurrency-mt-unsafe)
    const std::string_view cap = given && *given ? given : kDefaultCap;
    const KernelSet* found = std::ranges::find(kKernelSets, cap, &KernelSet::name);
    if (found != std::end(kKernelSets)) return found;
    std::string names;
    for (const KernelSet& set : kKernelSets) names.append(" ").append(set.name);
    refuse(operator_name, {kCapVariable}, "is \"", cap, "\", expected one of", names);
  }();
  return kHighest;
}

// The first use of the driver. Without one there are no devices.
const std::vector<DeviceFacts>& all_devices() {
  static const std::vector<DeviceFacts> kDevices = [] {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess) count = 0;
    std::vector<DeviceFacts> found(count);
    for (int index = 0; index < count; ++index) {
      cudaDeviceProp properties{};
      if (cudaGetDeviceProperties(&properties, index) != cudaSuccess) continue;
      DeviceFacts& facts = found[index];
      facts = {properties.name, 10 * properties.major + properties.minor, properties.multiProcessorCount,
               static_cast<int>(properties.sharedMemPerBlockOptin)};
      for (const KernelSet& set : kKernelSets) {
        const bool runs = set.hopper ? ATTNKIT_WITH_HOPPER && facts.capability == 90
                                     : has_code_for(ATTNKIT_CUDA_ARCHITECTURES, facts.capability);
        if (runs && set.shared_bytes <= facts.shared_bytes) facts.kernel_sets.push_back(&set);
      }
    }
    return found;
  }();
  return kDevices;
}

}  // namespace

int limit_multiprocessors(int most) { return multiprocessor_limit.exchange(most); }

std::vector<DeviceInfo> describe_devices() {
  const KernelSet* highest = highest_set("devices");
  std::vector<DeviceInfo> usable;
  for (int index = 0; const DeviceFacts& facts : all_devices()) {
    DeviceInfo info{{DeviceType::kCuda, index++}, facts.name};
    for (const KernelSet* set : facts.kernel_sets) {
      if (set >= highest) info.kernel_sets.emplace_back(set->name);
    }
    if (!info.kernel_sets.empty()) usable.push_back(info);
  }
  return usable;
}

void copy_to_host(const CudaCall& call, void* to, const void* from, size_t bytes) {
  const Gpu gpu(call);
  if (bytes > 0) gpu.check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, gpu.stream()));
  gpu.check(cudaStreamSynchronize(gpu.stream()));
}

Gpu::Gpu(const CudaCall& call) : call_(call) {
  const auto unusable = [&](const std::string& why) {
    return DeviceError(std::string(call.operator_name) + ": cuda:" + std::to_string(call.device) + why);
  };
  if (call.device < 0 || call.device >= std::ssize(all_devices())) {
    throw unusable(" is not a GPU with a driver as new as this build's CUDA");
  }
  facts_ = &all_devices()[call.device];
  const auto& sets = facts_->kernel_sets;
  if (sets.empty()) {
    throw unusable(" has compute capability " + std::to_string(facts_->capability) +
                   ", but attnkit needs 80 or more, and this build is for " ATTNKIT_CUDA_ARCHITECTURES);
  }
  const std::string_view wanted = call.context.kernel_set;
  const KernelSet* highest = highest_set(call.operator_name);
  const auto found = std::ranges::find_if(
      sets, [&](const KernelSet* set) { return wanted.empty() ? set >= highest : set->name == wanted; });
  if (found == sets.end()) {
    std::string names;
    for (const KernelSet* set : sets) names.append(names.empty() ? "" : ", ").append(set->name);
    call.fail("kernel_set", "is \"", wanted, "\", but ", facts_->name, " runs ", names);
  }
  kernel_set_ = *found;
  check(context_.enter(call.device));
}

Gpu::~Gpu() {
  if (owned_workspace_) cudaFreeAsync(owned_workspace_, stream());
}

int Gpu::multiprocessors() const {
  const int most = multiprocessor_limit.load(std::memory_order_relaxed);
  return most > 0 ? min_of(most, facts_->multiprocessors) : facts_->multiprocessors;
}

int Gpu::blocks_that_fit(int shared_bytes) const {
  return (kernel_set_->shared_bytes + kReservedSharedBytes) / (shared_bytes + kReservedSharedBytes);
}

std::string_view Gpu::kernel_name(std::string_view kernel) const {
  static std::mutex mutex;
  static std::set<std::string, std::less<>> names;
  char name[96];
  snprintf(name, sizeof name, "%s/%.*s", kernel_set_->name.data(), static_cast<int>(kernel.size()), kernel.data());
  const std::scoped_lock lock(mutex);
  const auto known = names.find(name);
  return known != names.end() ? *known : *names.emplace(name).first;
}

char* Gpu::workspace(const WorkspaceLayout& layout) {
  const size_t bytes = layout.bytes();
  if (bytes == 0) return nullptr;
  char* memory = call_.supplied_workspace(bytes);
  if (memory) return WorkspaceLayout::aligned(memory);
  check(cudaMallocAsync(&owned_workspace_, bytes, stream()));
  return static_cast<char*>(owned_workspace_);
}

void Gpu::check(cudaError_t status) const {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // reported here, so that the next call does not find it
  throw DeviceError(std::string(call_.operator_name) + ": " + cudaGetErrorString(status));
}

cudaLaunchConfig_t Gpu::configure(const void* kernel, const Grid& grid, cudaLaunchAttribute& attribute) const {
  if (grid.shared_bytes > kernel_set_->shared_bytes) check(cudaErrorLaunchOutOfResources);
  // The attribute belongs to the kernel, so it is always given one value: concurrent calls cannot undo each other's.
  if (grid.shared_bytes > 32 << 10) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel));
    const int most = facts_->shared_bytes - static_cast<int>(attributes.sharedSizeBytes);
    if (attributes.maxDynamicSharedSizeBytes != most) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
    }
  }
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = grid.blocks;
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream();
  config.attrs = &attribute;
  // Only code that was compiled for Hopper waits for the previous kernel, and so may overlap it.
  config.numAttrs = grid.overlap && kernel_set_->hopper ? 1 : 0;
  return config;
}

}  // namespace attnkit::cuda
