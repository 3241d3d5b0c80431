# Makes the interface target drvgpu_rmm_sdk where RMM 26.10 or later is in CMAKE_PREFIX_PATH. RMM's
# own CMake package is not used, because it needs a newer CMake than this project does.
include_guard(GLOBAL)

find_path(DRVGPU_RMM_INCLUDE_DIR rmm/mr/per_device_resource.hpp)
find_path(DRVGPU_RAPIDS_LOGGER_INCLUDE_DIR rapids_logger/logger.hpp)
find_library(DRVGPU_RMM_LIBRARY rmm PATH_SUFFIXES lib64)
find_library(DRVGPU_RAPIDS_LOGGER_LIBRARY rapids_logger PATH_SUFFIXES lib64)
if(NOT TARGET drvgpu_cuda_sdk OR NOT EXISTS "${DRVGPU_RMM_INCLUDE_DIR}/rmm/mr/per_device_resource.hpp"
   OR NOT DRVGPU_RAPIDS_LOGGER_INCLUDE_DIR OR NOT DRVGPU_RMM_LIBRARY OR NOT DRVGPU_RAPIDS_LOGGER_LIBRARY)
  message(STATUS "DrvGPU: leaving out what needs RMM: scripts/fetch-peers.sh gets it")
  return()
endif()

add_library(drvgpu_rmm_sdk INTERFACE)
# rapids/ has the CCCL that RMM was built with. It must be searched before the toolkit's, which newer
# versions of CMake add as a system folder, so it is not one.
target_include_directories(drvgpu_rmm_sdk INTERFACE ${DRVGPU_RMM_INCLUDE_DIR}/rapids)
target_include_directories(drvgpu_rmm_sdk SYSTEM INTERFACE
  ${DRVGPU_RMM_INCLUDE_DIR} ${DRVGPU_RAPIDS_LOGGER_INCLUDE_DIR})
target_compile_features(drvgpu_rmm_sdk INTERFACE cxx_std_20)
# The wheel's librmm has no path to the logger, so the program has to load that itself.
target_link_libraries(drvgpu_rmm_sdk INTERFACE drvgpu_cuda_sdk ${DRVGPU_RMM_LIBRARY}
  -Wl,--push-state,--no-as-needed ${DRVGPU_RAPIDS_LOGGER_LIBRARY} -Wl,--pop-state CUDA::cudart_static)
