# The plug-in, built against the llama.cpp in LLAMA_CPP. `make llama-cpp` drives this.
cmake_minimum_required(VERSION 3.25)
project(attnkit_llama_cpp LANGUAGES C CXX)

set(LLAMA_CPP "" CACHE PATH "A checkout of llama.cpp")
option(ATTNKIT_LLAMA_HOST "Also offer that llama.cpp's own targets, and the benchmark" OFF)
option(ATTNKIT_LLAMA_TESTS "And the tests. That llama.cpp is then quick to compile, and too slow to time" OFF)

set(ggml ${LLAMA_CPP}/ggml)
if(NOT EXISTS ${ggml}/src/ggml-backend-impl.h)
  message(FATAL_ERROR "attnkit: LLAMA_CPP must name llama.cpp's sources, but there is no ${ggml}/src/ggml-backend-impl.h")
endif()
file(STRINGS ${ggml}/include/ggml.h is_recent REGEX GGML_TENSOR_FLAG_COMPUTE)
if(NOT is_recent)
  message(FATAL_ERROR "attnkit: the llama.cpp in ${LLAMA_CPP} is too old. The plug-in needs ggml 0.11 or later.")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(NOT TARGET attnkit::attnkit)
  set(ATTNKIT_CUDA OFF CACHE STRING "")
  add_subdirectory(../.. attnkit EXCLUDE_FROM_ALL)
endif()

# It links no ggml, and uses the one in the program that loads it.
file(GLOB sources CONFIGURE_DEPENDS src/*.cpp)
add_library(ggml-attnkit MODULE ${sources})
target_include_directories(ggml-attnkit SYSTEM PRIVATE ${ggml}/include ${ggml}/src)
target_link_libraries(ggml-attnkit PRIVATE attnkit::attnkit ${CMAKE_DL_LIBS})
target_compile_options(ggml-attnkit PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
# ggml's CPU device keeps pointers into the library, so it must never be unloaded. Lazy binding lets it be preloaded
# into a program that has no ggml.
target_link_options(ggml-attnkit PRIVATE LINKER:--exclude-libs,ALL LINKER:-z,nodelete LINKER:-z,lazy)
set_target_properties(ggml-attnkit PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)

if(ATTNKIT_LLAMA_HOST)
  foreach(part COMMON TOOLS TESTS SERVER)
    set(LLAMA_BUILD_${part} ON CACHE BOOL "")
  endforeach()
  # Neither is needed to serve a local model, and the second is a download.
  set(LLAMA_OPENSSL OFF CACHE BOOL "")
  set(LLAMA_USE_PREBUILT_UI OFF CACHE BOOL "")
  add_compile_options($<$<BOOL:${ATTNKIT_LLAMA_TESTS}>:-O0>)
  add_subdirectory(${LLAMA_CPP} llama.cpp EXCLUDE_FROM_ALL)
  foreach(tool llama-cli llama-perplexity llama-server)
    if(TARGET ${tool})
      target_sources(${tool} PRIVATE load_backends.cpp)
    endif()
  endforeach()

  set(CMAKE_CXX_STANDARD 20)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
  add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
  add_library(random_models OBJECT EXCLUDE_FROM_ALL bench/random_models.cpp)
  target_link_libraries(random_models PUBLIC ggml)
  add_executable(attnkit-llama-bench EXCLUDE_FROM_ALL bench/main.cpp bench/deep_context.cpp)
  target_link_libraries(attnkit-llama-bench PRIVATE random_models llama)
  if(ATTNKIT_LLAMA_TESTS)
    add_subdirectory(tests)
  endif()
endif()
