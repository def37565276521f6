# A project of its own. It uses an installed attnkit, or with -DATTNKIT_CHECKOUT=<folder> builds one.
cmake_minimum_required(VERSION 3.25)
project(attnkit_example LANGUAGES CXX)

if(ATTNKIT_CHECKOUT)
  add_subdirectory(${ATTNKIT_CHECKOUT} attnkit)
elseif(NOT TARGET attnkit::attnkit)
  find_package(attnkit 0.1 REQUIRED)
endif()

add_executable(paged_decode paged_decode.cpp)
target_link_libraries(paged_decode PRIVATE attnkit::attnkit)
