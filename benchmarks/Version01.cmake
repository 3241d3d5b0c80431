# Version 0.1 as a contender: its CPU and CUDA backends, from the source that scripts/fetch-peers.sh
# exports. Its namespace is renamed, so that both versions can be in one process.
set(DRVGPU_VERSION_0_1_DIR ${PROJECT_SOURCE_DIR}/build/peers/drvgpu-0.1
  CACHE PATH "The source of DrvGPU 0.1")
set(root ${DRVGPU_VERSION_0_1_DIR})
if(NOT EXISTS ${root}/include/DrvGPU/version.hpp)
  message(FATAL_ERROR "DrvGPU: version 0.1 is not in ${root}: run scripts/fetch-peers.sh")
endif()

# It is shared or static as the present version is, and has the flags that it was released with.
file(GLOB sources ${root}/src/*/*.cpp ${root}/backends/cpu/*.cpp)
add_library(drvgpu_0_1 ${sources})
target_include_directories(drvgpu_0_1 SYSTEM PUBLIC ${root}/include PRIVATE ${root})
target_compile_definitions(drvgpu_0_1 PRIVATE drv_gpu_lib=drv_gpu_lib_0_1 DRVGPU_VERSION_TEXT="0.1.0")
target_link_libraries(drvgpu_0_1 PUBLIC Threads::Threads PRIVATE ${CMAKE_DL_LIBS})
target_link_options(drvgpu_0_1 PRIVATE LINKER:-z,nodelete LINKER:-Bsymbolic-functions)
set_target_properties(drvgpu_0_1 PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD_BATCH_SIZE 12)
if(TARGET drvgpu_cuda_sdk)
  file(GLOB sources ${root}/backends/cuda/*.cpp ${root}/backends/gpu/*.cpp)
  target_sources(drvgpu_0_1 PRIVATE ${sources})
  target_link_libraries(drvgpu_0_1 PRIVATE drvgpu_cuda_sdk)
endif()

add_library(drvgpu_peer_0_1 OBJECT version_0_1.cpp)
drvgpu_configure(drvgpu_peer_0_1)
target_link_libraries(drvgpu_peer_0_1 PRIVATE drvgpu_0_1)
target_link_libraries(drvgpu_benchmarks PRIVATE drvgpu_peer_0_1)
target_compile_definitions(drvgpu_benchmarks PRIVATE DRVGPU_VERSION_0_1_PEER)
