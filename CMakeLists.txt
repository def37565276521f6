cmake_minimum_required(VERSION 3.25)
project(attnkit VERSION 0.1.0 LANGUAGES CXX)

option(ATTNKIT_PYTHON "Build the Python extension" OFF)
option(ATTNKIT_TESTS "Build the C++ tests and examples" OFF)
set(ATTNKIT_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO if nvcc is found")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# What every target that compiles the library's private headers needs.
add_library(attnkit_internal INTERFACE)
target_include_directories(attnkit_internal INTERFACE include src)
target_compile_features(attnkit_internal INTERFACE cxx_std_20)
target_compile_options(attnkit_internal INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers -fno-math-errno>)
# A parent project that chose no build type would otherwise get unoptimised kernels without a word.
target_compile_options(attnkit_internal INTERFACE $<$<CONFIG:>:-O3>)
if(CMAKE_CXX_FLAGS MATCHES -fsanitize=)
  target_compile_definitions(attnkit_internal INTERFACE ATTNKIT_SANITIZED)
endif()

file(GLOB operator_sources CONFIGURE_DEPENDS src/ops/*.cpp)
add_library(attnkit STATIC ${operator_sources})
add_library(attnkit::attnkit ALIAS attnkit)
set_target_properties(attnkit PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_include_directories(attnkit PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_compile_features(attnkit PUBLIC cxx_std_20)
target_link_libraries(attnkit PRIVATE $<BUILD_INTERFACE:attnkit_internal>)

# GCC clears and copies structs with `rep` instructions, whose slow start comes to a tenth of a tiny call.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(quick_struct_copies $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-mstringop-strategy=libcall>)
endif()
target_compile_options(attnkit PRIVATE ${quick_struct_copies})

include(cmake/Cpu.cmake)
include(cmake/Cuda.cmake)

if(ATTNKIT_PYTHON)
  include(cmake/Python.cmake)
endif()
if(PROJECT_IS_TOP_LEVEL)
  include(cmake/Install.cmake)
endif()
if(ATTNKIT_TESTS)
  enable_testing()
  add_subdirectory(examples/cpp)
  add_subdirectory(tests/fuzz)
  add_subdirectory(tests/cpp)
endif()
