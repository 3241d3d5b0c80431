add_subdirectory(${PROJECT_SOURCE_DIR}/examples/kernels kernels)
find_package(Iconv REQUIRED)

# What the command, the benchmarks and the tests share. It is not installed.
file(GLOB sources CONFIGURE_DEPENDS trace/*.cpp profile/*.cpp workloads/*.cpp)
add_library(drvgpu_tools STATIC ${sources})
drvgpu_configure(drvgpu_tools)
target_link_libraries(drvgpu_tools PUBLIC DrvGPU::DrvGPU drvgpu_kernels PRIVATE Iconv::Iconv)
