# An installed GoogleTest if there is one. -DFETCHCONTENT_SOURCE_DIR_GOOGLETEST=<folder> builds one from there.
include(FetchContent)
set(BUILD_GMOCK OFF)
set(INSTALL_GTEST OFF)
FetchContent_Declare(googletest
  URL https://github.com/google/googletest/archive/refs/tags/v1.14.0.tar.gz
  URL_HASH SHA256=8ad598c73ad796e0d8280b082cebd82a630d73e73cd3c70057938a6501bba5d7
  FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(attnkit_tests ${test_sources})
target_link_libraries(attnkit_tests PRIVATE attnkit_trials GTest::gtest_main)
target_include_directories(attnkit_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(attnkit_tests PRIVATE -O1 -Wall -Wextra -Wno-missing-field-initializers)

add_test(NAME library COMMAND attnkit_tests --gtest_brief=1)
add_test(NAME example COMMAND paged_decode)
if(CMAKE_CROSSCOMPILING OR NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()

# The two ways into another project. The second only configures: to build would compile the library again.
set(example ${PROJECT_SOURCE_DIR}/examples/cpp)
set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)
set(same_tools -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM})
add_test(NAME install COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --component library --prefix ${prefix})
add_test(NAME find_package COMMAND ${CMAKE_CTEST_COMMAND} --build-and-test ${example} installed
  --build-generator ${CMAKE_GENERATOR} --build-options ${same_tools} -DCMAKE_PREFIX_PATH=${prefix}
  --test-command paged_decode)
set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(find_package PROPERTIES FIXTURES_REQUIRED installed)
add_test(NAME add_subdirectory COMMAND ${CMAKE_COMMAND} -S ${example} -B embedded -G ${CMAKE_GENERATOR} ${same_tools}
  -DATTNKIT_CHECKOUT=${PROJECT_SOURCE_DIR} -DATTNKIT_CUDA=${ATTNKIT_CUDA})
