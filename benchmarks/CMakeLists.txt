find_package(benchmark QUIET)
if(NOT benchmark_FOUND)
  drvgpu_missing("the benchmarks" "Google Benchmark was not found")
  return()
endif()

# In plain CMake too, these are built in the units that CI checks.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 12)

drvgpu_program(drvgpu_benchmarks
  SOURCES main.cpp allocation.cpp placement.cpp profile.cpp transfer.cpp opencl_peers.cpp
  LIBRARIES drvgpu_tools benchmark::benchmark)
target_compile_definitions(drvgpu_benchmarks PRIVATE DRVGPU_TRACE_DIR="${CMAKE_CURRENT_SOURCE_DIR}/traces")
if(TARGET drvgpu_opencl_sdk)
  target_link_libraries(drvgpu_benchmarks PRIVATE drvgpu_opencl_sdk)
endif()

if(NOT DRVGPU_HAS_NVCC)
  message(STATUS "DrvGPU: the benchmarks have no CUDA peers: nvcc was not found")
  return()
endif()
target_sources(drvgpu_benchmarks PRIVATE cuda_peers.cpp cub_peer.cu)
target_link_libraries(drvgpu_benchmarks PRIVATE drvgpu_cuda_sdk CUDA::cudart_static)
target_compile_definitions(drvgpu_benchmarks PRIVATE DRVGPU_CUDA_PEERS)

# A peer whose headers and libraries are found becomes a small library of its own.
function(drvgpu_add_peer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "INCLUDES;LIBRARIES;DEFINITIONS")
  if("${arg_INCLUDES};${arg_LIBRARIES}" MATCHES "NOTFOUND")
    message(STATUS "DrvGPU: the benchmarks leave out ${name}: it is not in CMAKE_PREFIX_PATH")
    return()
  endif()
  add_library(drvgpu_peer_${name} OBJECT ${name}_peer.cpp)
  drvgpu_configure(drvgpu_peer_${name})
  target_include_directories(drvgpu_peer_${name} SYSTEM PRIVATE ${arg_INCLUDES})
  target_compile_definitions(drvgpu_peer_${name} PRIVATE ${arg_DEFINITIONS})
  target_link_libraries(drvgpu_peer_${name} PRIVATE DrvGPU::DrvGPU drvgpu_cuda_sdk)
  target_link_libraries(drvgpu_benchmarks PRIVATE drvgpu_peer_${name} ${arg_LIBRARIES})
  # The wheels' libraries find the driver, and each other, only at run time.
  target_link_options(drvgpu_benchmarks PRIVATE LINKER:--allow-shlib-undefined LINKER:--disable-new-dtags)
  string(TOUPPER ${name} upper)
  target_compile_definitions(drvgpu_benchmarks PRIVATE DRVGPU_${upper}_PEER)
endfunction()

find_path(DRVGPU_RMM_INCLUDE_DIR rmm/mr/device/arena_memory_resource.hpp)
find_path(DRVGPU_RAPIDS_LOGGER_INCLUDE_DIR rapids_logger/logger.hpp)
find_library(DRVGPU_RMM_LIBRARY rmm PATH_SUFFIXES lib64)
find_library(DRVGPU_RAPIDS_LOGGER_LIBRARY rapids_logger PATH_SUFFIXES lib64)
drvgpu_add_peer(rmm
  INCLUDES ${DRVGPU_RMM_INCLUDE_DIR} ${DRVGPU_RMM_INCLUDE_DIR}/rapids ${DRVGPU_RAPIDS_LOGGER_INCLUDE_DIR}
  LIBRARIES ${DRVGPU_RMM_LIBRARY} ${DRVGPU_RAPIDS_LOGGER_LIBRARY}
  DEFINITIONS LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE)

find_path(DRVGPU_TORCH_INCLUDE_DIR c10/cuda/CUDACachingAllocator.h)
find_library(DRVGPU_C10_LIBRARY c10)
find_library(DRVGPU_C10_CUDA_LIBRARY c10_cuda)
drvgpu_add_peer(torch
  INCLUDES ${DRVGPU_TORCH_INCLUDE_DIR} LIBRARIES ${DRVGPU_C10_LIBRARY} ${DRVGPU_C10_CUDA_LIBRARY})
