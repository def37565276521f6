attnkit_emulate_sources(${emulator_dir}/self_test.cu)
add_executable(emulator_test EXCLUDE_FROM_ALL ${emulator_dir}/self_test.cu)
target_link_libraries(emulator_test PRIVATE attnkit_emulated attnkit_internal attnkit)
