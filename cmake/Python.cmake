find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS python/binding/*.cpp)
nanobind_add_module(_native NB_STATIC NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${binding_sources} python/binding/bench/cpu_probes.cpp)
target_link_libraries(_native PRIVATE attnkit attnkit_internal OpenMP::OpenMP_CXX)
if(ATTNKIT_CUDA AND NOT ATTNKIT_CUDA STREQUAL "EMULATOR")
  target_sources(_native PRIVATE python/binding/bench/gpu_runtime.cpp python/binding/bench/gpu_read.cu)
  target_compile_definitions(_native PRIVATE ATTNKIT_BENCH_CUDA_LIBRARIES="${CUDAToolkit_LIBRARY_DIR}")
  target_link_libraries(_native PRIVATE CUDA::cudart_static)
endif()
install(TARGETS _native LIBRARY DESTINATION attnkit COMPONENT python)
