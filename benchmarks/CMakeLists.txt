find_package(benchmark QUIET)
if(NOT benchmark_FOUND)
  drvgpu_missing("the benchmarks" "Google Benchmark was not found")
  return()
endif()

# In plain CMake too, these are built in the units that CI checks.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 16)

drvgpu_program(drvgpu_benchmarks
  SOURCES main.cpp allocation.cpp replay.cpp diagnostics.cpp many_streams.cpp many_holes.cpp
    placement.cpp profile.cpp transfer.cpp scatter.cpp sporadic.cpp frames.cpp files.cpp
    contenders.cpp native_streams.cpp opencl_peers.cpp
  LIBRARIES drvgpu_tools benchmark::benchmark ${CMAKE_DL_LIBS})
set_source_files_properties(contenders.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_definitions(drvgpu_benchmarks PRIVATE DRVGPU_TRACE_DIR="${CMAKE_CURRENT_SOURCE_DIR}/traces")
if(TARGET drvgpu_opencl_sdk)
  target_link_libraries(drvgpu_benchmarks PRIVATE drvgpu_opencl_sdk)
endif()

option(DRVGPU_BENCHMARK_VERSION_0_1 "Run version 0.1 in the benchmarks, beside this one" OFF)
if(DRVGPU_BENCHMARK_VERSION_0_1)
  include(${CMAKE_CURRENT_SOURCE_DIR}/Version01.cmake)
endif()

if(NOT DRVGPU_HAS_NVCC)
  message(STATUS "DrvGPU: the benchmarks have no CUDA peers: nvcc was not found")
  return()
endif()
target_sources(drvgpu_benchmarks PRIVATE cuda_peers.cpp cuda_frames.cpp graphs.cpp pages.cpp sharing.cpp cub_peer.cu)
target_link_libraries(drvgpu_benchmarks PRIVATE drvgpu_cuda_sdk CUDA::cudart_static)
target_compile_definitions(drvgpu_benchmarks PRIVATE DRVGPU_CUDA_PEERS
  LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE)
if(DRVGPU_HIP_PLATFORM STREQUAL "nvidia")
  target_compile_definitions(drvgpu_benchmarks PRIVATE DRVGPU_HIP_ON_NVIDIA)
endif()
# From CUDA 13 on, CCCL has a folder of its own, which older versions of CMake do not know.
foreach(folder ${CUDAToolkit_INCLUDE_DIRS})
  if(EXISTS ${folder}/cccl)
    target_include_directories(drvgpu_benchmarks SYSTEM PRIVATE ${folder}/cccl)
  endif()
endforeach()

# A peer whose headers and libraries are found becomes a small library of its own.
function(drvgpu_add_peer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "INCLUDES;LIBRARIES")
  if("${arg_INCLUDES};${arg_LIBRARIES}" MATCHES "NOTFOUND")
    message(STATUS "DrvGPU: the benchmarks leave out ${name}: it is not in CMAKE_PREFIX_PATH")
    return()
  endif()
  add_library(drvgpu_peer_${name} OBJECT ${name}_peer.cpp)
  drvgpu_configure(drvgpu_peer_${name})
  target_include_directories(drvgpu_peer_${name} SYSTEM PRIVATE ${arg_INCLUDES})
  target_link_libraries(drvgpu_peer_${name} PRIVATE DrvGPU::DrvGPU drvgpu_cuda_sdk ${arg_LIBRARIES})
  target_link_libraries(drvgpu_benchmarks PRIVATE drvgpu_peer_${name})
  # The wheels' libraries find the driver, and each other, only at run time.
  target_link_options(drvgpu_benchmarks PRIVATE LINKER:--allow-shlib-undefined LINKER:--disable-new-dtags)
  string(TOUPPER ${name} upper)
  target_compile_definitions(drvgpu_benchmarks PRIVATE DRVGPU_${upper}_PEER)
endfunction()

include(${PROJECT_SOURCE_DIR}/cmake/Rmm.cmake)
if(TARGET drvgpu_rmm_sdk)
  drvgpu_add_peer(rmm LIBRARIES drvgpu_rmm_sdk)
endif()

find_path(DRVGPU_TORCH_INCLUDE_DIR c10/cuda/CUDACachingAllocator.h)
find_library(DRVGPU_C10_LIBRARY c10)
find_library(DRVGPU_C10_CUDA_LIBRARY c10_cuda)
drvgpu_add_peer(torch
  INCLUDES ${DRVGPU_TORCH_INCLUDE_DIR} LIBRARIES ${DRVGPU_C10_LIBRARY} ${DRVGPU_C10_CUDA_LIBRARY})
