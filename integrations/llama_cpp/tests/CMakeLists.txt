find_package(GTest REQUIRED)

# Of the host, only the kernels run long enough to repay any optimisation.
target_compile_options(ggml-base PRIVATE $<$<COMPILE_LANGUAGE:C>:-O1>)
target_compile_options(ggml-cpu PRIVATE -O1)

add_library(trial OBJECT trial.cpp)
target_link_libraries(trial PUBLIC ggml GTest::gmock_main)
target_compile_definitions(trial PUBLIC ATTNKIT_PLUGIN="$<TARGET_FILE:ggml-attnkit>")

add_executable(node_tests attention_test.cpp session_test.cpp sparse_test.cpp)
target_link_libraries(node_tests PRIVATE trial)

# Apart, since its stock contexts must be made before anything loads the plug-in.
add_executable(model_tests model_test.cpp)
target_link_libraries(model_tests PRIVATE trial random_models llama)
