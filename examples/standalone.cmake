# What DrvGPU's own build gives this folder, for when it is built alone against an installed DrvGPU.
find_package(DrvGPU 0.2 REQUIRED)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

function(drvgpu_missing part reason)
  message(STATUS "Leaving out ${part}: ${reason}")
endfunction()

# DrvGPU's own build adds its warnings and its tests through these two.
function(drvgpu_configure)
endfunction()
function(drvgpu_test_on)
endfunction()

find_path(DRVGPU_OPENCL_INCLUDE_DIR CL/cl.h PATHS /usr/local/cuda/include /opt/rocm/include)
if(DRVGPU_OPENCL_INCLUDE_DIR)
  add_library(drvgpu_opencl_sdk INTERFACE)
  target_include_directories(drvgpu_opencl_sdk SYSTEM INTERFACE ${DRVGPU_OPENCL_INCLUDE_DIR})
  target_compile_definitions(drvgpu_opencl_sdk INTERFACE
    DRVGPU_HAS_OPENCL CL_TARGET_OPENCL_VERSION=300 CL_USE_DEPRECATED_OPENCL_1_2_APIS=)
else()
  drvgpu_missing("OpenCL" "CL/cl.h was not found")
endif()

find_package(CUDAToolkit 11.3 QUIET)
if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  if(NOT CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 75)  # with its PTX, which runs on every later GPU
  endif()
  set(CMAKE_CUDA_STANDARD 17)
  enable_language(CUDA)
  set(DRVGPU_HAS_NVCC ON)
else()
  drvgpu_missing("the examples in CUDA C++" "no CUDA toolkit of 11.3 or later was found")
endif()
