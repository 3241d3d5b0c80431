# A project of a user's. It takes DrvGPU from an installed prefix, or from the git URL in DRVGPU_URL.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

if(DRVGPU_URL)
  include(FetchContent)
  FetchContent_Declare(DrvGPU GIT_REPOSITORY ${DRVGPU_URL} GIT_TAG main)
  FetchContent_MakeAvailable(DrvGPU)
else()
  find_package(DrvGPU 0.1 REQUIRED)
endif()

add_executable(app basic_allocation.cpp)
target_link_libraries(app PRIVATE DrvGPU::DrvGPU)

# The README's example, in each form for which the test names a compiler or a library.
if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  add_executable(quickstart quickstart.cu)
  target_link_libraries(quickstart PRIVATE DrvGPU::DrvGPU)
endif()
if(OPENCL_LOADER)
  add_executable(quickstart_opencl quickstart_opencl.cpp)
  target_compile_options(quickstart_opencl PRIVATE ${OPENCL_FLAGS})
  target_link_libraries(quickstart_opencl PRIVATE DrvGPU::DrvGPU ${OPENCL_LOADER})
endif()
