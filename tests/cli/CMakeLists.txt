find_package(Python3 3.10 QUIET COMPONENTS Interpreter)
if(NOT Python3_FOUND)
  drvgpu_missing("the tests of the command" "Python 3.10 was not found")
  return()
endif()

foreach(name commands check report bench demo)
  add_test(NAME cli.${name} COMMAND Python3::Interpreter -B -m unittest -v ${name}_test
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(cli.${name} PROPERTIES ENVIRONMENT DRVGPU_COMMAND=$<TARGET_FILE:drvgpu_cli>)
endforeach()

# These put a library that misbehaves between the command and the real OpenCL loader.
find_library(DRVGPU_OPENCL_LIBRARY NAMES OpenCL libOpenCL.so.1)
if(NOT TARGET drvgpu_opencl_sdk OR NOT DRVGPU_OPENCL_LIBRARY)
  drvgpu_missing("the tests of the command on a broken driver" "they need OpenCL")
elseif(NOT DRVGPU_SANITIZE)  # A sanitizer's runtime must be the first library loaded.
  add_library(drvgpu_broken_opencl MODULE broken_opencl.cpp)
  drvgpu_configure(drvgpu_broken_opencl)
  target_link_libraries(drvgpu_broken_opencl PRIVATE drvgpu_opencl_sdk ${CMAKE_DL_LIBS}
    -Wl,--no-as-needed ${DRVGPU_OPENCL_LIBRARY})
  add_test(NAME cli.broken_driver COMMAND Python3::Interpreter -B -m unittest -v broken_driver_test
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_property(TEST cli.broken_driver PROPERTY ENVIRONMENT DRVGPU_COMMAND=$<TARGET_FILE:drvgpu_cli>
    DRVGPU_BROKEN_OPENCL=$<TARGET_FILE:drvgpu_broken_opencl>)
endif()

# These open the pages in Chromium, and are a test of their own so that ctest shows a skip.
add_test(NAME cli.pages COMMAND Python3::Interpreter -B -m unittest -v pages_test
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(cli.pages PROPERTIES
  ENVIRONMENT DRVGPU_COMMAND=$<TARGET_FILE:drvgpu_cli>
  SKIP_REGULAR_EXPRESSION "skipped 'Chromium is not installed'")

get_property(gpu_tests DIRECTORY PROPERTY TESTS)
set_tests_properties(${gpu_tests} PROPERTIES RESOURCE_LOCK gpu)
