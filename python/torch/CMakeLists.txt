# It needs nothing of PyTorch to build: the two meet through abi/, or through C function pointers.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(drvgpu_torch SHARED ${sources})
target_link_libraries(drvgpu_torch PRIVATE DrvGPU::DrvGPU)
target_compile_options(drvgpu_torch PRIVATE -fno-semantic-interposition)
target_link_options(drvgpu_torch PRIVATE LINKER:-Bsymbolic-functions)
drvgpu_configure(drvgpu_torch)

# Without the Python package, its module for the pluggable hooks stands alone as drvgpu_torch.
set(hooks ${PROJECT_SOURCE_DIR}/python/drvgpu/torch/_hooks.py)
add_custom_command(TARGET drvgpu_torch POST_BUILD COMMAND ${CMAKE_COMMAND} -E copy_if_different
  ${hooks} $<TARGET_FILE_DIR:drvgpu_torch>/drvgpu_torch.py)
set_target_properties(drvgpu_torch PROPERTIES
  INSTALL_RPATH "$ORIGIN/.." LINK_DEPENDS ${hooks} VISIBILITY_INLINES_HIDDEN ON)
if(DRVGPU_INSTALL)
  install(TARGETS drvgpu_torch DESTINATION ${CMAKE_INSTALL_LIBDIR}/drvgpu)
  install(FILES ${hooks} DESTINATION ${CMAKE_INSTALL_LIBDIR}/drvgpu RENAME drvgpu_torch.py)
endif()

# Users compile abi/ against their own PyTorch. Here it is compiled so that it cannot rot.
find_path(DRVGPU_TORCH_HOST_INCLUDE_DIR ATen/core/CachingHostAllocator.h)
if(DRVGPU_BUILD_TESTS AND DRVGPU_TORCH_HOST_INCLUDE_DIR)
  add_library(drvgpu_torch_abi OBJECT abi/allocator.cpp)
  target_include_directories(drvgpu_torch_abi SYSTEM PRIVATE ${DRVGPU_TORCH_HOST_INCLUDE_DIR})
  target_link_libraries(drvgpu_torch_abi PRIVATE drvgpu_cuda_sdk)
  set_target_properties(drvgpu_torch_abi PROPERTIES CXX_STANDARD 20 UNITY_BUILD OFF)
  drvgpu_configure(drvgpu_torch_abi)
elseif(DRVGPU_BUILD_TESTS)
  drvgpu_missing("PyTorch's allocator classes" "scripts/fetch-peers.sh gets their headers")
endif()
