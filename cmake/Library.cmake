find_package(Threads REQUIRED)

file(GLOB library_sources CONFIGURE_DEPENDS
  src/*/*.cpp backends/*.cpp backends/cpu/*.cpp backends/kernel/*.cpp)
add_library(DrvGPU ${library_sources})
add_library(DrvGPU::DrvGPU ALIAS DrvGPU)
set_source_files_properties(src/facade/c_api.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
drvgpu_configure(DrvGPU)
target_compile_features(DrvGPU PUBLIC cxx_std_17)
target_include_directories(DrvGPU PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(DrvGPU PUBLIC Threads::Threads PRIVATE ${CMAKE_DL_LIBS})
target_compile_definitions(DrvGPU PRIVATE DRVGPU_VERSION_TEXT="${PROJECT_VERSION}")
# The copy threads and the exit hooks run code of the library until the process ends.
target_link_options(DrvGPU PRIVATE LINKER:-z,nodelete LINKER:-Bsymbolic-functions
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
set_target_properties(DrvGPU PROPERTIES
  OUTPUT_NAME drvgpu
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
  POSITION_INDEPENDENT_CODE ON)
if(NOT SKBUILD)  # A wheel holds no symbolic links.
  set_target_properties(DrvGPU PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
endif()

# The kernel's source and its PTX become string constants.
set(kernel ${PROJECT_SOURCE_DIR}/backends/kernel)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${kernel}/move.cl ${kernel}/move.ptx)
file(READ ${kernel}/move.cl move_source)
file(READ ${kernel}/move.ptx move_ptx)
configure_file(${kernel}/move_texts.inc.in generated/backends/kernel/move_texts.inc @ONLY)
target_include_directories(DrvGPU PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)

# Each vendor's headers become an interface target, drvgpu_<name>_sdk. Nothing is linked: the
# runtimes are opened when they are first used.
function(drvgpu_add_sdk name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "INCLUDES;DEFINITIONS")
  add_library(drvgpu_${name}_sdk INTERFACE)
  target_include_directories(drvgpu_${name}_sdk SYSTEM INTERFACE ${arg_INCLUDES})
  target_compile_definitions(drvgpu_${name}_sdk INTERFACE ${arg_DEFINITIONS})
endfunction()

function(drvgpu_use_sdk name)
  foreach(property INCLUDE_DIRECTORIES COMPILE_DEFINITIONS)
    get_target_property(${property} drvgpu_${name}_sdk INTERFACE_${property})
  endforeach()
  target_include_directories(DrvGPU SYSTEM PRIVATE ${INCLUDE_DIRECTORIES})
  target_compile_definitions(DrvGPU PRIVATE ${COMPILE_DEFINITIONS})
endfunction()

function(drvgpu_add_backend name)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  target_sources(DrvGPU PRIVATE ${sources})
  drvgpu_use_sdk(${name})
endfunction()

if(DRVGPU_WITH_OPENCL)
  find_path(DRVGPU_OPENCL_INCLUDE_DIR CL/cl.h
    PATHS /usr/local/cuda/include /opt/rocm/include)
  if(DRVGPU_OPENCL_INCLUDE_DIR)
    drvgpu_add_sdk(opencl INCLUDES ${DRVGPU_OPENCL_INCLUDE_DIR}
      DEFINITIONS DRVGPU_HAS_OPENCL CL_TARGET_OPENCL_VERSION=300 CL_USE_DEPRECATED_OPENCL_1_2_APIS=)
    drvgpu_add_backend(opencl backends/opencl/*.cpp)
  else()
    drvgpu_missing("the OpenCL backend" "CL/cl.h was not found")
  endif()
endif()

if(DRVGPU_WITH_CUDA)
  if(SKBUILD)  # pip has brought NVIDIA's headers, and the library needs no more of a toolkit.
    find_path(cuda_includes cudaTypedefs.h PATHS /usr/local/cuda/include)
  else()
    find_package(CUDAToolkit 11.3 QUIET)
  endif()
  if(CUDAToolkit_FOUND)
    set(cuda_includes ${CUDAToolkit_INCLUDE_DIRS})
  endif()
  if(cuda_includes)
    drvgpu_add_sdk(cuda INCLUDES ${cuda_includes} DEFINITIONS DRVGPU_HAS_CUDA)
    drvgpu_add_backend(cuda backends/cuda/*.cpp backends/gpu/*.cpp)
    find_path(DRVGPU_NVTX_INCLUDE_DIR nvtx3/nvToolsExt.h HINTS ${cuda_includes})
    if(DRVGPU_NVTX_INCLUDE_DIR)
      drvgpu_add_sdk(nvtx INCLUDES ${DRVGPU_NVTX_INCLUDE_DIR} DEFINITIONS DRVGPU_HAS_NVTX)
      drvgpu_use_sdk(nvtx)
    else()
      message(STATUS "DrvGPU: leaving out the ranges for Nsight: nvtx3/nvToolsExt.h was not found")
    endif()
  else()
    # NVIDIA's toolkit is in no distribution's main archive, so even a strict build goes on.
    message(STATUS "DrvGPU: leaving out the CUDA backend: no CUDA toolkit of 11.3 or later was found")
  endif()
endif()

if(DRVGPU_WITH_HIP)
  set(hip_sources backends/hip/api.cpp backends/hip/compiler.cpp backends/hip/graphs.cpp backends/hip/sharing.cpp)
  # find_package(hip) would need hipcc.
  find_path(DRVGPU_HIP_INCLUDE_DIR hip/hip_runtime_api.h
    HINTS ENV HIP_PATH ENV ROCM_PATH PATHS /opt/rocm PATH_SUFFIXES include)
  if(NOT DRVGPU_HIP_PLATFORM MATCHES "^(amd|nvidia)$")
    message(FATAL_ERROR "DRVGPU_HIP_PLATFORM is '${DRVGPU_HIP_PLATFORM}': choose amd or nvidia")
  elseif(NOT DRVGPU_HIP_INCLUDE_DIR)
    drvgpu_missing("the HIP backend" "hip/hip_runtime_api.h was not found")
  elseif(DRVGPU_HIP_PLATFORM STREQUAL "amd")
    drvgpu_add_sdk(hip INCLUDES ${DRVGPU_HIP_INCLUDE_DIR}
      DEFINITIONS DRVGPU_HAS_HIP __HIP_PLATFORM_AMD__)
    drvgpu_add_backend(hip ${hip_sources} backends/hip/amd/*.cpp backends/gpu/*.cpp)
  elseif(TARGET drvgpu_cuda_sdk AND BUILD_SHARED_LIBS)
    drvgpu_add_sdk(hip INCLUDES ${DRVGPU_HIP_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS}
      DEFINITIONS DRVGPU_HAS_HIP __HIP_PLATFORM_NVIDIA__)
    drvgpu_add_backend(hip ${hip_sources} backends/hip/platform_nvidia.cpp)
    target_link_libraries(DrvGPU PRIVATE CUDA::cudart_static)
  else()
    drvgpu_missing("the HIP backend" "its NVIDIA platform needs the CUDA toolkit and a shared library")
  endif()
endif()

# The platform that is not chosen is still compiled in a strict build, so that it cannot rot.
if(DRVGPU_STRICT AND TARGET drvgpu_hip_sdk AND TARGET drvgpu_cuda_sdk
   AND DRVGPU_HIP_PLATFORM STREQUAL "amd" AND NOT DRVGPU_SANITIZE)
  add_library(drvgpu_hip_nvidia OBJECT ${hip_sources} backends/hip/platform_nvidia.cpp)
  drvgpu_configure(drvgpu_hip_nvidia)
  target_link_libraries(drvgpu_hip_nvidia PRIVATE drvgpu_cuda_sdk)
  target_include_directories(drvgpu_hip_nvidia PRIVATE include)
  target_include_directories(drvgpu_hip_nvidia SYSTEM PRIVATE ${DRVGPU_HIP_INCLUDE_DIR})
  target_compile_definitions(drvgpu_hip_nvidia PRIVATE __HIP_PLATFORM_NVIDIA__)
endif()
