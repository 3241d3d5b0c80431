# The launcher of kernels that are compiled at run time. It links no vendor's library.
add_library(drvgpu_kernels STATIC opencl.cpp rtc.cpp)
drvgpu_configure(drvgpu_kernels)
target_link_libraries(drvgpu_kernels
  PUBLIC DrvGPU::DrvGPU ${CMAKE_DL_LIBS} PRIVATE $<TARGET_NAME_IF_EXISTS:drvgpu_opencl_sdk>)
if(CUDAToolkit_FOUND)
  target_compile_definitions(drvgpu_kernels PRIVATE DRVGPU_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
endif()
