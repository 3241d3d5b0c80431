#include <gtest/gtest.h>

#include <fstream>

#include "tests/fuzz/readers.hpp"

namespace drv_gpu_lib::test {
namespace {

/// Each line of the file is an input, in hexadecimal.
void ReadKeptInputs(const std::string& name, bool (*read)(const std::string&)) {
    std::ifstream file(DRVGPU_SOURCE_DIR "/tests/fuzz/" + name + ".hex");
    int accepted = 0;
    int refused = 0;
    for (std::string line; std::getline(file, line);) {
        std::string input;
        for (std::size_t at = 0; at < line.size(); at += 2)
            input += static_cast<char>(std::stoi(line.substr(at, 2), nullptr, 16));
        EXPECT_NO_THROW(++(read(input) ? accepted : refused)) << line;
    }
    EXPECT_GT(accepted, 0);
    EXPECT_GT(refused, 0);
}

TEST(KeptFuzzInputs, EachSizeIsReadOrRefused) {
    ReadKeptInputs("Size", FuzzSize);
}

TEST(KeptFuzzInputs, EachTraceIsReadOrRefused) {
    ReadKeptInputs("Trace", FuzzTrace);
}

}  // namespace
}  // namespace drv_gpu_lib::test
