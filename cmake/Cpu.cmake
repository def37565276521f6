find_package(OpenMP REQUIRED COMPONENTS CXX)
file(GLOB cpu_sources CONFIGURE_DEPENDS src/cpu/*.cpp)
target_sources(attnkit PRIVATE ${cpu_sources})
target_link_libraries(attnkit PRIVATE OpenMP::OpenMP_CXX)
