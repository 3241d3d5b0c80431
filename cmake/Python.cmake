# Finds Python and nanobind, and the headers that pip has installed beside them. `make` keeps such an
# environment in build/python.
set(environment ${PROJECT_SOURCE_DIR}/build/python)
if(NOT SKBUILD AND NOT Python_EXECUTABLE AND EXISTS ${environment}/requirements.txt)
  set(Python_EXECUTABLE ${environment}/bin/python)
endif()
find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS ${SKBUILD_SABI_COMPONENT})

if(Python_FOUND)
  execute_process(OUTPUT_VARIABLE sites OUTPUT_STRIP_TRAILING_WHITESPACE
    COMMAND ${Python_EXECUTABLE} -c "import sys; print(*filter(None, sys.path), sep=';')")
  list(TRANSFORM sites APPEND /nanobind OUTPUT_VARIABLE places)
  find_package(nanobind CONFIG QUIET HINTS ${places})
  # The versioned tensor needs a newer header than distributions have.
  list(TRANSFORM sites APPEND /tvm_ffi/3rdparty/dlpack/include OUTPUT_VARIABLE places)
  find_path(DRVGPU_PYTHON_DLPACK_DIR dlpack/dlpack.h HINTS ${places} NO_DEFAULT_PATH)
endif()

if(NOT nanobind_FOUND OR NOT DRVGPU_PYTHON_DLPACK_DIR)
  set(nanobind_FOUND OFF)
  set(reason "it needs Python's headers, and what pyproject.toml lists under build-system")
  if(SKBUILD)
    message(FATAL_ERROR "DrvGPU: the Python package cannot be built: ${reason}")
  endif()
  drvgpu_missing("the Python package" "${reason}")
elseif(SKBUILD)
  foreach(site ${sites})
    list(APPEND CMAKE_INCLUDE_PATH ${site}/nvidia/cu13/include ${site}/nlohmann_json/include)
  endforeach()
endif()
