# `cmake --install`, for `find_package(attnkit)`.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/attnkit)
configure_package_config_file(cmake/attnkitConfig.cmake.in attnkitConfig.cmake INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(attnkitConfigVersion.cmake COMPATIBILITY SameMinorVersion)

install(TARGETS attnkit EXPORT attnkitTargets COMPONENT library)
install(DIRECTORY include/attnkit DESTINATION include COMPONENT library)
install(EXPORT attnkitTargets NAMESPACE attnkit:: DESTINATION ${package_dir} COMPONENT library)
install(FILES ${PROJECT_BINARY_DIR}/attnkitConfig.cmake ${PROJECT_BINARY_DIR}/attnkitConfigVersion.cmake
  DESTINATION ${package_dir} COMPONENT library)
