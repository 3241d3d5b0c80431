// scripts/fuzz.sh builds this once for each reader.

#include <cstdint>

#include "tests/fuzz/readers.hpp"

#ifndef DRVGPU_FUZZED
#define DRVGPU_FUZZED FuzzTrace
#endif

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
    drv_gpu_lib::test::DRVGPU_FUZZED({reinterpret_cast<const char*>(data), size});
    return 0;
}
