find_package(Python3 3.10 QUIET COMPONENTS Interpreter)
if(NOT Python3_FOUND)
  drvgpu_missing("the tests of the command" "Python 3.10 was not found")
  return()
endif()

foreach(name commands report bench demo)
  add_test(NAME cli.${name} COMMAND Python3::Interpreter -B -m unittest -v ${name}_test
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(cli.${name} PROPERTIES ENVIRONMENT DRVGPU_COMMAND=$<TARGET_FILE:drvgpu_cli>)
endforeach()

# These open the pages in Chromium, and are a test of their own so that ctest shows a skip.
add_test(NAME cli.pages COMMAND Python3::Interpreter -B -m unittest -v pages_test
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(cli.pages PROPERTIES
  ENVIRONMENT DRVGPU_COMMAND=$<TARGET_FILE:drvgpu_cli>
  SKIP_REGULAR_EXPRESSION "skipped 'Chromium is not installed'")
