# `make amd-test` preloads this library under AMD's runtimes. It is never instrumented, since it
# plays the hardware.
file(GLOB sources CONFIGURE_DEPENDS stand_in/*.cpp)
add_library(drvgpu_hsa_stand_in MODULE ${sources})
set(DRVGPU_SANITIZE "")
drvgpu_configure(drvgpu_hsa_stand_in)
target_compile_features(drvgpu_hsa_stand_in PRIVATE cxx_std_17)
target_compile_options(drvgpu_hsa_stand_in PRIVATE -O1)
target_include_directories(drvgpu_hsa_stand_in PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_include_directories(drvgpu_hsa_stand_in SYSTEM PRIVATE
  ${DRVGPU_HSA_INCLUDE_DIR} ${DRVGPU_HSA_INCLUDE_DIR}/hsa)
target_link_libraries(drvgpu_hsa_stand_in PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

add_custom_target(drvgpu_amd_tests)
add_dependencies(drvgpu_amd_tests drvgpu_hsa_stand_in drvgpu_tests)
if(TARGET drvgpu_cli)
  add_dependencies(drvgpu_amd_tests drvgpu_cli)
endif()
