find_path(DRVGPU_JSON_INCLUDE_DIR nlohmann/json.hpp)
if(NOT DRVGPU_JSON_INCLUDE_DIR)
  drvgpu_missing("the drvgpu command" "it needs nlohmann-json")
  return()
endif()

# The files of the pages become string constants, so the command needs nothing beside it.
set(constants "")
foreach(entry PageHtml=page.html PageCss=page.css ChartsJs=charts.js ReportJs=report.js BenchJs=bench.js)
  string(REPLACE "=" ";" entry ${entry})
  list(GET entry 0 name)
  list(GET entry 1 file)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pages/${file})
  file(READ pages/${file} text)
  string(APPEND constants "constexpr const char* k${name} = R\"page(${text})page\";\n")
endforeach()
configure_file(page_files.inc.in page_files.inc @ONLY)

file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tools/check/*.cpp)
add_library(drvgpu_checks STATIC ${sources})
drvgpu_configure(drvgpu_checks)
target_link_libraries(drvgpu_checks PUBLIC DrvGPU::DrvGPU)
target_compile_options(drvgpu_checks PRIVATE -Og)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
drvgpu_program(drvgpu_cli SOURCES ${sources} LIBRARIES drvgpu_checks drvgpu_tools)
target_include_directories(drvgpu_cli PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(drvgpu_cli SYSTEM PRIVATE ${DRVGPU_JSON_INCLUDE_DIR})
# All that it times is compiled elsewhere, and the JSON library is slow to optimise.
target_compile_options(drvgpu_cli PRIVATE -Og)
set_source_files_properties(trace_json.cpp PROPERTIES COMPILE_OPTIONS -O2 SKIP_UNITY_BUILD_INCLUSION ON)  # It visits each block.
set_target_properties(drvgpu_cli PROPERTIES OUTPUT_NAME drvgpu)
