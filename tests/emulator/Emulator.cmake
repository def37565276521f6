# Builds the CUDA sources as host C++, against the stand-in headers in this folder.
option(ATTNKIT_EMULATOR_ASAN "Run the emulated kernels under AddressSanitizer" OFF)
set(emulator_dir ${CMAKE_CURRENT_LIST_DIR})

# For every target that holds emulated code.
add_library(attnkit_emulated INTERFACE)
target_include_directories(attnkit_emulated INTERFACE ${emulator_dir})  # before src/, for cuda/ptx.cuh
target_compile_definitions(attnkit_emulated INTERFACE ATTNKIT_WITH_HOPPER=1 ATTNKIT_CUDA_ARCHITECTURES="90a-real")
target_compile_options(attnkit_emulated INTERFACE
  -fno-strict-aliasing -fwrapv -ffp-contract=off -fdata-sections -Wno-unknown-pragmas -Wno-maybe-uninitialized)
if(ATTNKIT_EMULATOR_ASAN)
  target_compile_options(attnkit_emulated INTERFACE -fsanitize=address -fno-omit-frame-pointer -g1)
  target_link_options(attnkit INTERFACE -fsanitize=address)
endif()

# Like nvcc, includes the runtime's header by itself. -O1 is the quickest way to a finished test run.
function(attnkit_emulate_sources)
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX
    COMPILE_OPTIONS "-include;cuda_runtime.h;-O1;-fsanitize=alignment;-fno-sanitize-recover=alignment")
endfunction()

file(GLOB emulator_sources CONFIGURE_DEPENDS ${emulator_dir}/*.cpp)
attnkit_emulate_sources(${cuda_sources} ${hopper_sources})
add_library(attnkit_emulator OBJECT ${emulator_sources} ${cuda_sources} ${hopper_sources})
set_target_properties(attnkit_emulator PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_link_libraries(attnkit_emulator PRIVATE attnkit_emulated attnkit_internal)
target_sources(attnkit PRIVATE $<TARGET_OBJECTS:attnkit_emulator>)
target_link_options(attnkit INTERFACE LINKER:-T,${emulator_dir}/shared_memory.ld)

# The extension is defined later.
function(attnkit_add_emulator_binding)
  set_source_files_properties(python/binding/module.cpp python/binding/dlpack.cpp PROPERTIES
    INCLUDE_DIRECTORIES ${emulator_dir} COMPILE_DEFINITIONS ATTNKIT_EMULATOR)
  target_sources(_native PRIVATE python/binding/bench/gpu_runtime.cpp)
  set_source_files_properties(python/binding/bench/gpu_runtime.cpp PROPERTIES
    INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/tests/emulator COMPILE_OPTIONS "-include;bench_runtime.h")
  set_property(SOURCE python/binding/module.cpp python/binding/bench/gpu_runtime.cpp APPEND PROPERTY
    COMPILE_DEFINITIONS ATTNKIT_BENCH_CUDA_LIBRARIES="")
endfunction()
if(ATTNKIT_PYTHON)
  cmake_language(DEFER CALL attnkit_add_emulator_binding)
endif()
