include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/DrvGPU)
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})

install(TARGETS DrvGPU EXPORT DrvGPUTargets)
install(DIRECTORY include/DrvGPU TYPE INCLUDE)
install(FILES CHANGELOG.md LICENSE README.md TYPE DOC)
install(EXPORT DrvGPUTargets NAMESPACE DrvGPU:: DESTINATION ${package_dir})
if(TARGET drvgpu_cli)
  set_property(TARGET drvgpu_cli APPEND PROPERTY INSTALL_RPATH "$ORIGIN/${bin_to_lib}")
  install(TARGETS drvgpu_cli)
endif()

configure_package_config_file(cmake/DrvGPUConfig.cmake.in DrvGPUConfig.cmake
  INSTALL_DESTINATION ${package_dir})
# Source that builds against one release builds against every later one.
write_basic_package_version_file(DrvGPUConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/DrvGPUConfig.cmake ${PROJECT_BINARY_DIR}/DrvGPUConfigVersion.cmake
  DESTINATION ${package_dir})

# Paths relative to the file, so that the prefix can be moved.
file(RELATIVE_PATH pc_to_include
  ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/drvgpu.pc.in drvgpu.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/drvgpu.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR DEB)
  set(CPACK_PACKAGE_NAME drvgpu)
  set(CPACK_PACKAGE_CONTACT "The DrvGPU authors")
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_SECTION libdevel)
  set(CPACK_DEBIAN_PACKAGE_DEPENDS "libc6, libstdc++6")
  set(CPACK_DEBIAN_PACKAGE_SUGGESTS "ocl-icd-libopencl1")
  include(CPack)
endif()
