# This folder is also a project of its own: cmake -S examples -B build -DCMAKE_PREFIX_PATH=PREFIX
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  cmake_minimum_required(VERSION 3.22)
  project(DrvGPUExamples LANGUAGES CXX)
  include(standalone.cmake)
  add_subdirectory(kernels)
endif()

# drvgpu_example(file BACKENDS ... [LIBRARIES ...] [ARGUMENTS ...]): a program, and a test of it on
# each of the backends.
function(drvgpu_example file)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "BACKENDS;LIBRARIES;ARGUMENTS")
  cmake_path(GET file STEM name)
  add_executable(${name} ${file})
  target_link_libraries(${name} PRIVATE DrvGPU::DrvGPU ${arg_LIBRARIES})
  drvgpu_configure(${name})
  set_target_properties(${name} PROPERTIES UNITY_BUILD OFF)
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
  drvgpu_test_on(example.${name} "${arg_BACKENDS}" ${name} ${arg_ARGUMENTS})
endfunction()

# The quickstarts and the filters are what a user would write, and know nothing of exit code 77.
function(drvgpu_skip_if_absent test)
  if(DRVGPU_BUILD_TESTS)
    set_tests_properties(${test} PROPERTIES SKIP_REGULAR_EXPRESSION "is not available")
  endif()
endfunction()

set(with_kernels opencl coarse cuda hip)
drvgpu_example(basic_allocation.cpp BACKENDS cpu opencl cuda hip)
drvgpu_example(shared_buffer.cpp BACKENDS cpu ${with_kernels})
foreach(name svm_buffer linked_list metadata_and_bulk zero_copy overlap two_devices)
  drvgpu_example(${name}.cpp BACKENDS ${with_kernels} LIBRARIES drvgpu_kernels)
endforeach()
if(DRVGPU_BUILD_TESTS)
  set_property(TEST example.two_devices.opencl example.two_devices.coarse
    APPEND PROPERTY ENVIRONMENT "POCL_DEVICES=pthread pthread")
endif()
drvgpu_example(uppercase_file.cpp BACKENDS opencl cuda hip LIBRARIES drvgpu_kernels
  ARGUMENTS ${PROJECT_SOURCE_DIR}/benchmarks/traces/llm_decode.csv)

find_library(DRVGPU_OPENCL_LIBRARY NAMES OpenCL libOpenCL.so.1)
if(TARGET drvgpu_opencl_sdk AND DRVGPU_OPENCL_LIBRARY)
  set(opencl drvgpu_opencl_sdk ${DRVGPU_OPENCL_LIBRARY})
  drvgpu_example(external_buffer.cpp BACKENDS opencl LIBRARIES ${opencl})
  drvgpu_example(quickstart_opencl.cpp BACKENDS opencl LIBRARIES ${opencl})
  drvgpu_skip_if_absent(example.quickstart_opencl.opencl)
  drvgpu_example(streaming_fft/fft_filter_opencl.cpp BACKENDS opencl LIBRARIES ${opencl})
  drvgpu_skip_if_absent(example.fft_filter_opencl.opencl)
  target_compile_options(fft_filter_opencl PRIVATE -O2)  # It has 2 ms to make and check a frame.
endif()
if(DRVGPU_HAS_NVCC)
  drvgpu_example(quickstart.cu BACKENDS cuda)
  drvgpu_skip_if_absent(example.quickstart.cuda)
endif()
if(DRVGPU_HAS_NVCC AND TARGET CUDA::cufft)
  drvgpu_example(streaming_fft/fft_filter_cufft.cu BACKENDS cuda LIBRARIES CUDA::cufft)
  drvgpu_skip_if_absent(example.fft_filter_cufft.cuda)
  target_compile_options(fft_filter_cufft PRIVATE -Xcompiler=-O2)
endif()

add_subdirectory(interop)
