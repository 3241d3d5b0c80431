# It needs nothing of PyTorch to build: the two meet through C function pointers.
add_library(drvgpu_torch MODULE plugin.cpp)
target_link_libraries(drvgpu_torch PRIVATE DrvGPU::DrvGPU)
drvgpu_configure(drvgpu_torch)

# The Python module finds the plug-in beside itself.
add_custom_command(TARGET drvgpu_torch POST_BUILD COMMAND ${CMAKE_COMMAND} -E copy_if_different
  ${CMAKE_CURRENT_SOURCE_DIR}/drvgpu_torch.py $<TARGET_FILE_DIR:drvgpu_torch>)
set_target_properties(drvgpu_torch PROPERTIES
  INSTALL_RPATH "$ORIGIN/.." LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/drvgpu_torch.py)
if(DRVGPU_INSTALL)
  install(TARGETS drvgpu_torch DESTINATION ${CMAKE_INSTALL_LIBDIR}/drvgpu)
  install(FILES drvgpu_torch.py DESTINATION ${CMAKE_INSTALL_LIBDIR}/drvgpu)
endif()
