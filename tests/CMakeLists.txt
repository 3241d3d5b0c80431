find_package(GTest QUIET)
if(NOT TARGET GTest::gmock)
  drvgpu_missing("the tests" "GoogleTest and GoogleMock were not found")
  return()
endif()

# In plain CMake too, these are built in the units that CI checks.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 12)

# The library with nothing hidden, for tests that put a double in place of a driver. Linked first,
# it leaves nothing to take from the shared one.
add_library(drvgpu_internals STATIC $<TARGET_OBJECTS:DrvGPU>)
set_target_properties(drvgpu_internals PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(drvgpu_internals INTERFACE $<TARGET_PROPERTY:DrvGPU,LINK_LIBRARIES>)
target_link_options(drvgpu_internals INTERFACE LINKER:--as-needed)

file(GLOB sources CONFIGURE_DEPENDS
  support/*.cpp system/*.cpp core/*.cpp order/*.cpp pool/*.cpp memory/*.cpp transfer/*.cpp
  diagnostics/*.cpp tools/*.cpp backends/*.cpp interop/*.cpp amd/*_test.cpp
  ${PROJECT_SOURCE_DIR}/python/torch/*.cpp)
list(FILTER sources EXCLUDE REGEX python/torch/exports)
drvgpu_program(drvgpu_tests SOURCES ${sources} LIBRARIES drvgpu_tools drvgpu_internals GTest::gmock GTest::gtest_main)
# Optimising the tests costs minutes and finds nothing: the library has its own flags.
target_compile_options(drvgpu_tests PRIVATE -O0)
target_compile_definitions(drvgpu_tests PRIVATE DRVGPU_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
foreach(sdk opencl cuda hip)
  if(TARGET drvgpu_${sdk}_sdk)
    target_link_libraries(drvgpu_tests PRIVATE drvgpu_${sdk}_sdk)
  endif()
endforeach()
if(TARGET drvgpu_cuda_sdk)
  target_link_libraries(drvgpu_tests PRIVATE CUDA::cudart_static)
  # CUDA 13 keeps cuda::mr in a folder of its own, and its headers do not mix with HIP's.
  list(TRANSFORM CUDAToolkit_INCLUDE_DIRS APPEND /cccl OUTPUT_VARIABLE cccl)
  target_include_directories(drvgpu_tests SYSTEM PRIVATE ${cccl})
  set_source_files_properties(interop/cuda_memory_resource_test.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endif()
target_include_directories(drvgpu_tests SYSTEM PRIVATE support/gpu_aware_mpi)

# One process for each target, since opening a device takes longer than most tests.
set(targets CPU OpenCL OpenCLCoarse OpenCLNoSvm CUDA HIP FakeCUDA)
set(not_unit */*)
if(DRVGPU_SANITIZE MATCHES "thread")
  string(APPEND not_unit :Slabs.TheTraces*:PoolModel.*)  # long, and on one thread
endif()
add_test(NAME unit COMMAND drvgpu_tests --gtest_brief=1 --gtest_filter=-${not_unit})
set_tests_properties(unit PROPERTIES ENVIRONMENT "POCL_DEVICES=pthread pthread")
function(drvgpu_conformance name filter)
  add_test(NAME conformance.${name} COMMAND drvgpu_tests --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(conformance.${name} PROPERTIES
    SKIP_REGULAR_EXPRESSION "PASSED  . 0 tests.[^F]*$" ENVIRONMENT "${ARGN}")
endfunction()
if(DRVGPU_SANITIZE MATCHES "thread")
  # The sweeps, and the variants of a backend, would add minutes and no threads.
  set(left_out -Faults*)
  list(REMOVE_ITEM targets OpenCLCoarse OpenCLNoSvm)
else()
  # The rest of the suite runs on AMD's own runtimes, in `make amd-test`.
  drvgpu_conformance(FakeHIP Faults.*/FakeHIP:FakeGpus.*/FakeHIP:Graph*/FakeHIP:Sharing.*/FakeHIP)
endif()
foreach(target ${targets})
  drvgpu_conformance(${target} */${target}${left_out})
endforeach()

# Two more OpenCL runtimes. Neither can run the profile's long kernels, both are slow to make large
# buffers, and Oclgrind crashes under threads.
find_library(DRVGPU_OCLGRIND_ICD oclgrind-rt-icd PATH_SUFFIXES oclgrind)
find_file(DRVGPU_RUSTICL_ICD rusticl.icd PATHS /etc/OpenCL/vendors)
if(NOT DRVGPU_OCLGRIND_ICD OR NOT DRVGPU_RUSTICL_ICD)
  drvgpu_missing("the tests on Oclgrind and rusticl" "they are not both installed")
elseif(NOT DRVGPU_SANITIZE)
  drvgpu_conformance(rusticl */OpenCL-Faults*:Profile*:*CacheIsTight*
    OCL_ICD_VENDORS=${DRVGPU_RUSTICL_ICD} RUSTICL_ENABLE=llvmpipe)
  # Oclgrind interprets kernels, and these two would take most of its time.
  set(long_kernels *PoisonsNewBlocks*:*StreamAnArrayThatIsLarger*)
  drvgpu_conformance(Oclgrind */OpenCL-Faults*:Profile*:*CacheIsTight*:Soak*:*Threads*:${long_kernels}
    OCL_ICD_VENDORS=${DRVGPU_OCLGRIND_ICD})
  # It exits with 0 whatever it finds.
  set_tests_properties(conformance.Oclgrind PROPERTIES
    FAIL_REGULAR_EXPRESSION "Invalid (read|write|memory)|OCLGRIND FATAL")
endif()

# ThreadSanitizer's runtime brings an operator new that a program cannot always replace.
if(NOT DRVGPU_SANITIZE MATCHES "thread")
  drvgpu_program(drvgpu_host_exhaustion SOURCES programs/host_exhaustion.cpp
    support/fake_cuda.cpp support/fake_gpu.cpp support/fake_gpu_graphs.cpp support/fake_gpu_memory.cpp
    LIBRARIES drvgpu_internals $<TARGET_NAME_IF_EXISTS:drvgpu_cuda_sdk>)
  target_compile_options(drvgpu_host_exhaustion PRIVATE -O0)
  add_test(NAME host_exhaustion COMMAND drvgpu_host_exhaustion)
endif()
if(NOT DRVGPU_SANITIZE)
  drvgpu_program(drvgpu_no_malloc SOURCES programs/no_malloc.cpp)
  target_compile_options(drvgpu_no_malloc PRIVATE -O0)
  drvgpu_test_on(no_malloc "cpu;opencl;cuda;hip" drvgpu_no_malloc)
endif()

find_library(DRVGPU_OPENCL_LIBRARY NAMES OpenCL libOpenCL.so.1)
if(TARGET drvgpu_opencl_sdk AND DRVGPU_OPENCL_LIBRARY AND NOT DRVGPU_SANITIZE)
  drvgpu_program(drvgpu_kernel_arguments SOURCES programs/kernel_arguments.cpp
    LIBRARIES drvgpu_opencl_sdk ${DRVGPU_OPENCL_LIBRARY})
  target_compile_options(drvgpu_kernel_arguments PRIVATE -O0)
  drvgpu_test_on(kernel_arguments "opencl;coarse" drvgpu_kernel_arguments)
  drvgpu_program(drvgpu_specification SOURCES programs/specification.cpp
    LIBRARIES drvgpu_tools drvgpu_opencl_sdk ${DRVGPU_OPENCL_LIBRARY})
  target_compile_options(drvgpu_specification PRIVATE -O0)
  drvgpu_test_on(specification "opencl;coarse;cuda;hip" drvgpu_specification)
endif()

drvgpu_program(drvgpu_sharing_processes SOURCES programs/sharing_processes.cpp support/test_kernels.cpp
  LIBRARIES drvgpu_tools)
target_compile_options(drvgpu_sharing_processes PRIVATE -O0)
drvgpu_test_on(sharing_processes "cpu;opencl;cuda;hip" drvgpu_sharing_processes)

drvgpu_program(drvgpu_static_teardown SOURCES programs/static_teardown.cpp)
drvgpu_test_on(teardown "cpu;opencl;cuda;hip" drvgpu_static_teardown)

# AMD's runtime, like a CPU's OpenCL, ends the process at a kernel's fault.
set(survivors cuda)
if(DRVGPU_HIP_PLATFORM STREQUAL "nvidia")
  list(APPEND survivors hip)
endif()
drvgpu_program(drvgpu_kernel_fault SOURCES programs/kernel_fault.cpp LIBRARIES drvgpu_tools)
target_compile_options(drvgpu_kernel_fault PRIVATE -O0)
drvgpu_test_on(kernel_fault "${survivors}" drvgpu_kernel_fault)

if(TARGET drvgpu_cuda_sdk AND NOT DRVGPU_SANITIZE)
  drvgpu_program(drvgpu_ported_program SOURCES programs/ported_program.cpp support/test_kernels.cpp
    LIBRARIES drvgpu_tools drvgpu_cuda_sdk CUDA::cudart_static)
  target_compile_options(drvgpu_ported_program PRIVATE -O0)
  drvgpu_test_on(ported_program "${survivors}" drvgpu_ported_program)
endif()

include(${PROJECT_SOURCE_DIR}/cmake/Rmm.cmake)
if(TARGET drvgpu_rmm_sdk AND NOT DRVGPU_SANITIZE)
  drvgpu_program(drvgpu_rmm_resource SOURCES programs/rmm_resource.cpp LIBRARIES drvgpu_rmm_sdk)
  target_compile_options(drvgpu_rmm_resource PRIVATE -O0)
  drvgpu_test_on(rmm cuda drvgpu_rmm_resource)
endif()

# PyTorch's copy of the DLPack header is newer than Debian's, and covers the versioned tensor.
find_path(DRVGPU_NEW_DLPACK_INCLUDE_DIR ATen/dlpack.h)
find_path(DRVGPU_DLPACK_INCLUDE_DIR dlpack/dlpack.h)
foreach(folder ${DRVGPU_NEW_DLPACK_INCLUDE_DIR} ${DRVGPU_DLPACK_INCLUDE_DIR})
  if(folder)
    target_include_directories(drvgpu_tests SYSTEM PRIVATE ${folder})
  endif()
endforeach()

find_package(Python3 QUIET COMPONENTS Interpreter)
if(Python3_FOUND AND NOT DRVGPU_SANITIZE)  # A sanitizer's runtime must be the first library loaded.
  drvgpu_program(drvgpu_profiled SOURCES programs/profiled.cpp)
  target_compile_options(drvgpu_profiled PRIVATE -O0)
  add_library(drvgpu_recording_profiler MODULE programs/recording_profiler.cpp)
  drvgpu_configure(drvgpu_recording_profiler)
  target_link_libraries(drvgpu_recording_profiler PRIVATE $<TARGET_NAME_IF_EXISTS:drvgpu_nvtx_sdk>)
  set(variables LD_PRELOAD)
  if(TARGET drvgpu_nvtx_sdk)
    list(APPEND variables NVTX_INJECTION64_PATH)
  endif()
  add_test(NAME profiler_ranges
    COMMAND ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/programs/test_profiled.py
      $<TARGET_FILE:drvgpu_profiled> $<TARGET_FILE:drvgpu_recording_profiler> ${variables})
endif()

if(NOT DRVGPU_DLPACK_INCLUDE_DIR OR NOT Python3_FOUND)
  drvgpu_missing("the tests with PyTorch" "they need dlpack/dlpack.h and Python")
elseif(TARGET drvgpu_cuda_sdk AND NOT DRVGPU_SANITIZE)
  add_library(drvgpu_dlpack_bridge MODULE torch/dlpack_bridge.cpp)
  drvgpu_configure(drvgpu_dlpack_bridge)
  target_compile_options(drvgpu_dlpack_bridge PRIVATE -O0)
  target_include_directories(drvgpu_dlpack_bridge SYSTEM PRIVATE ${DRVGPU_DLPACK_INCLUDE_DIR})
  target_link_libraries(drvgpu_dlpack_bridge PRIVATE DrvGPU::DrvGPU)
  drvgpu_test_on(torch cuda ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/torch/test_dlpack.py)
  set_property(TEST torch.cuda APPEND PROPERTY ENVIRONMENT BRIDGE=$<TARGET_FILE:drvgpu_dlpack_bridge>)
endif()

# The package is laid out as in a wheel, from what this build has made.
if(TARGET drvgpu_python AND TARGET drvgpu_cli)
  set(site ${PROJECT_BINARY_DIR}/site)
  add_test(NAME python.layout
    COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --component python --prefix ${site})
  add_test(NAME python COMMAND ${Python_EXECUTABLE} -m pytest -q ${CMAKE_CURRENT_SOURCE_DIR}/python)
  set_tests_properties(python.layout PROPERTIES FIXTURES_SETUP site)
  set_tests_properties(python PROPERTIES FIXTURES_REQUIRED site ENVIRONMENT_MODIFICATION
    "PYTHONPATH=path_list_prepend:${site};XDG_CACHE_HOME=set:${PROJECT_BINARY_DIR}/cache")
  add_test(NAME package.wheel
    COMMAND ${Python_EXECUTABLE} -m pytest -q ${CMAKE_CURRENT_SOURCE_DIR}/package/test_wheel.py)
  set_tests_properties(package.wheel PROPERTIES TIMEOUT 1200 SKIP_REGULAR_EXPRESSION "^s+ ")
endif()

find_path(DRVGPU_HSA_INCLUDE_DIR hsa/amd_hsa_queue.h HINTS ${DRVGPU_HIP_INCLUDE_DIR})
if(NOT DRVGPU_HSA_INCLUDE_DIR)
  drvgpu_missing("the simulated AMD device" "hsa/amd_hsa_queue.h was not found")
elseif(TARGET drvgpu_hip_sdk AND DRVGPU_HIP_PLATFORM STREQUAL "amd")
  add_subdirectory(amd)
endif()

if(TARGET drvgpu_cli)
  add_subdirectory(cli)
endif()

if(Python3_FOUND AND NOT DRVGPU_SANITIZE)
  add_test(NAME project COMMAND ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/project/test_project.py)
  if(DRVGPU_INSTALL AND PROJECT_IS_TOP_LEVEL)
    add_test(NAME package
      COMMAND ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/package/test_package.py ${PROJECT_BINARY_DIR})
    # It compiles the library and the examples again.
    set_tests_properties(package PROPERTIES TIMEOUT 1200)
  endif()
endif()

# Some tests fill the device, so those that may open a real GPU run one at a time.
get_property(gpu_tests DIRECTORY PROPERTY TESTS)
list(FILTER gpu_tests EXCLUDE REGEX "^conformance\\.(CPU|Fake.*|rusticl|Oclgrind)$")
set_tests_properties(${gpu_tests} PROPERTIES RESOURCE_LOCK gpu)

if(DRVGPU_SANITIZE)
  # Mesa's OpenCL drivers leak when they are loaded, so here the loader sees PoCL alone.
  get_property(all_tests DIRECTORY PROPERTY TESTS)
  set_property(TEST ${all_tests} APPEND PROPERTY ENVIRONMENT OCL_ICD_VENDORS=pocl.icd)
  # When a loaded driver's thread-local block happens to start 16 bytes into a page, GCC 12's hook
  # takes its bounds from a header that glibc no longer writes, and the leak check crashes. The
  # blocks are searched for pointers without the hook too.
  set(no_hook intercept_tls_get_addr=0)
  set_property(TEST ${all_tests} APPEND PROPERTY ENVIRONMENT TSAN_OPTIONS=${no_hook}
    LSAN_OPTIONS=${no_hook}:suppressions=${CMAKE_CURRENT_SOURCE_DIR}/support/lsan.supp)
  # At exit the library leaves the driver's objects alone, on purpose.
  set_property(TEST teardown.opencl teardown.cuda teardown.hip APPEND PROPERTY ENVIRONMENT
    ASAN_OPTIONS=detect_leaks=0)
  # The leak checker needs ptrace, which these deny themselves.
  list(FILTER all_tests INCLUDE REGEX "^sharing_processes")
  set_property(TEST ${all_tests} APPEND PROPERTY ENVIRONMENT ASAN_OPTIONS=detect_leaks=0)
endif()
