// Memory, graphs and events. Everything but a capture happens on the default stream.
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <vector>

#include "attnkit/error.h"
#include "bench.h"
#include "cuda/runtime/multiprocessors.h"
#include "gpu_read.h"

namespace attnkit::python {
namespace {

namespace nb = nanobind;

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // reported here, so that the next call does not find it
  throw DeviceError(cudaGetErrorString(status));
}

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

// Owns what `create` stores through its argument.
template <class Handle, class Create>
Owned<Handle> own(cudaError_t (*destroy)(Handle), const Create& create) {
  Handle handle{};
  check(create(&handle));
  return {handle, destroy};
}

void* pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

struct GpuMemory {
  GpuMemory(size_t bytes, int index)
      : device(index), memory(own(cudaFree, [&](void** made) {
          check(cudaSetDevice(index));
          return cudaMalloc(made, bytes);
        })) {}

  int device;
  Owned<void*> memory;
};

nb::ndarray<> capsule(nb::handle memory, uintptr_t address, const std::vector<size_t>& shape,
                      const std::vector<int64_t>& strides, uint8_t type_code, uint8_t bits) {
  return nb::ndarray<>(pointer(address), shape.size(), shape.data(), memory, strides.data(), {type_code, bits, 1},
                       nb::device::cuda::value, nb::cast<const GpuMemory&>(memory).device);
}

nb::dict gpu_facts(int index) {
  cudaDeviceProp properties{};
  int driver = 0;
  check(cudaGetDeviceProperties(&properties, index));
  check(cudaDriverGetVersion(&driver));
  nb::dict facts;
  facts["capability"] = 10 * properties.major + properties.minor;
  facts["multiprocessors"] = properties.multiProcessorCount;
  facts["memory"] = properties.totalGlobalMem;
  facts["driver"] = driver;
  facts["runtime"] = CUDART_VERSION;
#ifdef ATTNKIT_BOUNDED_WAITS
  facts["bounded_waits"] = true;
#else
  facts["bounded_waits"] = false;
#endif
  return facts;
}

class Graph {
 public:
  // Captures the work that `enqueue` puts on the stream that it is given.
  explicit Graph(const nb::callable& enqueue) {
    const auto stream = own(cudaStreamDestroy, cudaStreamCreate);
    check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal));
    const auto end_capture = [&](cudaGraph_t* made) { return cudaStreamEndCapture(stream.get(), made); };
    try {
      enqueue(reinterpret_cast<uintptr_t>(stream.get()));
    } catch (...) {
      cudaGraph_t partial = nullptr;
      if (end_capture(&partial) == cudaSuccess) cudaGraphDestroy(partial);
      cudaGetLastError();
      throw;
    }
    const auto graph = own(cudaGraphDestroy, end_capture);
    executable_ = own(cudaGraphExecDestroy,
                      [&](cudaGraphExec_t* made) { return cudaGraphInstantiateWithFlags(made, graph.get(), 0); });
  }

  void replay() const { check(cudaGraphLaunch(executable_.get(), nullptr)); }

 private:
  Owned<cudaGraphExec_t> executable_{nullptr, cudaGraphExecDestroy};
};

class Stopwatch {
 public:
  void start() { check(cudaEventRecord(start_.get())); }

  // Waits for the work since start(), and returns its seconds.
  double stop() {
    check(cudaEventRecord(stop_.get()));
    check(cudaEventSynchronize(stop_.get()));
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start_.get(), stop_.get()));
    return milliseconds * 1e-3;
  }

 private:
  static Owned<cudaEvent_t> make_event() {
    return own(cudaEventDestroy, [](cudaEvent_t* made) { return cudaEventCreate(made); });
  }

  Owned<cudaEvent_t> start_ = make_event();
  Owned<cudaEvent_t> stop_ = make_event();
};

}  // namespace

void bind_gpu_runtime(nb::module_& module) {
  module.attr("CUDA_MAJOR") = CUDART_VERSION / 1000;
  module.attr("CUDA_LIBRARIES") = ATTNKIT_BENCH_CUDA_LIBRARIES;
  nb::class_<GpuMemory>(module, "GpuMemory")
      .def(nb::init<size_t, int>())
      .def_ro("device", &GpuMemory::device)
      .def_prop_ro("address", [](const GpuMemory& self) { return reinterpret_cast<uintptr_t>(self.memory.get()); });
  nb::class_<Graph>(module, "Graph").def(nb::init<const nb::callable&>()).def("replay", &Graph::replay);
  nb::class_<Stopwatch>(module, "Stopwatch")
      .def(nb::init<>())
      .def("start", &Stopwatch::start)
      .def("stop", &Stopwatch::stop);
  module.def("use_gpu", [](int index) { check(cudaSetDevice(index)); });
  module.def("gpu_facts", gpu_facts);
  module.def("limit_multiprocessors", cuda::limit_multiprocessors);
  module.def("gpu_capsule", capsule);
  module.def("gpu_read", [](uintptr_t address, size_t bytes) { check(read_gpu_memory(pointer(address), bytes)); });
  module.def("gpu_fill",
             [](uintptr_t address, int byte, size_t bytes) { check(cudaMemset(pointer(address), byte, bytes)); });
  module.def("gpu_copy", [](uintptr_t to, uintptr_t from, size_t bytes) {
    if (bytes > 0) check(cudaMemcpy(pointer(to), pointer(from), bytes, cudaMemcpyDefault));
  });
}

}  // namespace attnkit::python
