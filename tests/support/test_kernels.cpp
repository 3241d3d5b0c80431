#include "tests/support/test_kernels.hpp"

#include <algorithm>
#include <cstring>

namespace drv_gpu_lib::test {
namespace {

template <typename T>
T ReadArgument(const tools::KernelArgument& argument) {
    T value{};
    std::memcpy(static_cast<void*>(&value), argument.GetBytes(), sizeof(T));
    return value;
}

class EmulatedKernels final : public tools::Kernels {
public:
    explicit EmulatedKernels(HostLauncher launcher) : launcher_(std::move(launcher)) {}

    void Run(const std::string& name, const tools::Launch& launch,
             const std::vector<tools::KernelArgument>& arguments) override {
        launcher_(launch.stream, [name, arguments] {
            if (name == "poke") {
                ReadArgument<std::uint8_t*>(
                    arguments[0])[ReadArgument<std::int64_t>(arguments[1])] = 1;
                return;
            }
            auto* const words = ReadArgument<std::uint32_t*>(arguments[0]);
            const auto value = ReadArgument<std::uint32_t>(arguments[2]);
            std::for_each(words, words + ReadArgument<std::size_t>(arguments[1]),
                          [&](std::uint32_t& word) { word = value + (name == "add" ? word : 0); });
        });
    }

private:
    HostLauncher launcher_;
};

}  // namespace

std::unique_ptr<tools::Kernels> CompileTestKernels(IBackend& backend) {
    return tools::Kernels::Compile(backend, R"(
        KERNEL void add(GLOBAL u32* words, u64 count, u32 value) {
            if (GLOBAL_ID < count) words[GLOBAL_ID] += value;
        }
        KERNEL void set_slowly(GLOBAL u32* words, u64 count, u32 value, u32 spins, u32 zero) {
            u32 noise = value | 1;
            for (u32 i = 0; i < spins; ++i) {
                noise ^= noise << 13;
                noise ^= noise >> 17;
            }
            for (u64 i = 0; i < count; ++i) words[i] = value + (noise & zero);
        }
        KERNEL void poke(GLOBAL u8* bytes, long offset) { bytes[offset] = 1; })");
}

std::unique_ptr<tools::Kernels> EmulateTestKernels(HostLauncher launcher) {
    return std::make_unique<EmulatedKernels>(std::move(launcher));
}

}  // namespace drv_gpu_lib::test
