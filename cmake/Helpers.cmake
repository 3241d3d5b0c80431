# Says in one line that a part is left out, or stops a strict build.
function(drvgpu_missing part reason)
  if(DRVGPU_STRICT)
    message(FATAL_ERROR "DrvGPU: ${part} cannot be built: ${reason}")
  endif()
  message(STATUS "DrvGPU: leaving out ${part}: ${reason}")
endfunction()

# The settings of the project's own code. None of them reaches a user's target.
function(drvgpu_configure target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  set(warnings -Wall -Wextra -Wpedantic -Wshadow -Wconversion)
  if(DRVGPU_STRICT)
    list(APPEND warnings -Werror)
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>)
  endif()
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:C,CXX>:${warnings}>" $<$<COMPILE_LANGUAGE:CXX>:-Wnon-virtual-dtor>)
  if(DRVGPU_SANITIZE)
    set(sanitize -fsanitize=${DRVGPU_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
    target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${sanitize}>")
    target_link_options(${target} PRIVATE -fsanitize=${DRVGPU_SANITIZE})
  endif()
endfunction()

# drvgpu_program(name SOURCES ... [LIBRARIES ...])
function(drvgpu_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} DrvGPU::DrvGPU)
  drvgpu_configure(${name})
endfunction()

# Adds a test "<name>.<backend>" of a command for each of `backends`. "coarse" is OpenCL held to
# coarse-grain SVM. The command exits with 77 where its backend is absent.
function(drvgpu_test_on name backends)
  if(NOT DRVGPU_BUILD_TESTS)
    return()
  endif()
  foreach(backend ${backends})
    set(environment DRVGPU_BACKEND=${backend})
    if(backend STREQUAL "coarse")
      set(environment DRVGPU_BACKEND=opencl DRVGPU_OPENCL_SVM=coarse)
    endif()
    add_test(NAME ${name}.${backend} COMMAND ${ARGN})
    set_tests_properties(${name}.${backend} PROPERTIES
      SKIP_RETURN_CODE 77 ENVIRONMENT "${environment}" RESOURCE_LOCK gpu)
  endforeach()
endfunction()
