// Reads a file into device memory, turns its ASCII letters to upper case there, and checks the
// result. Usage: uppercase_file INPUT [OUTPUT]

#include <algorithm>
#include <filesystem>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"
#include "example.hpp"
#include "kernels/kernels.hpp"

namespace {

void Uppercase(const std::string& input, const char* output) {
    using namespace drv_gpu_lib;
    const std::size_t size = std::filesystem::file_size(input);
    DrvGPU gpu;
    gpu.Initialize();
    const auto kernels = tools::Kernels::Compile(gpu.GetBackend(), R"(
        KERNEL void uppercase(GLOBAL u8* text, u64 size) {
            const u64 i = GLOBAL_ID;
            if (i < size && text[i] >= 'a' && text[i] <= 'z') text[i] -= 32;
        })");

    const auto text = gpu.GetMemoryManager().AllocateBuffer(size);
    ReadFile(*text, input, {0, size});
    if (size != 0) kernels->Run("uppercase", {size}, {*text, size});
    std::vector<char> result(size);
    Copy(result.data(), *text, size);

    std::vector<char> expected(size);
    ReadFile(expected.data(), input, {0, size});
    std::transform(expected.begin(), expected.end(), expected.begin(), [](char letter) {
        return letter >= 'a' && letter <= 'z' ? static_cast<char>(letter - 32) : letter;
    });
    example::Check(result == expected, "the device and the host agree");
    if (output != nullptr) WriteFile(output, *text, size);

    std::cout << "Converted and checked " << FormatBytes(size) << ".\n";
    gpu.GetMemoryManager().PrintStatistics();
}

}  // namespace

int main(int argc, char** argv) {
    if (argc != 2 && argc != 3) {
        std::cerr << "usage: uppercase_file INPUT [OUTPUT]\n";
        return 2;
    }
    return example::Run([&] { Uppercase(argv[1], argv[2]); });
}
