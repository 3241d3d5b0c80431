// The runtime compiles and dispatches the tests' kernels, but nothing here can run their code.

#include <algorithm>
#include <atomic>
#include <thread>

#include "tests/amd/stand_in/hold.hpp"
#include "tests/amd/stand_in/stand_in.hpp"

namespace drv_gpu_lib::test::hsa {
namespace {

std::atomic<bool> held{false};

struct OfAdd {
    std::uint32_t* words;
    std::size_t count;
    std::uint32_t value;
};

struct OfSetSlowly {
    std::uint32_t* words;
    std::size_t count;
    std::uint32_t value;
    std::uint32_t spins;
};

struct OfPoke {
    std::uint8_t* bytes;
    std::int64_t offset;
};

}  // namespace

bool RunTestKernel(const std::string& name, const void* arguments) {
    if (name == "add.kd") {
        const auto add = Read<OfAdd>(arguments);
        std::for_each(OnHost(add.words), OnHost(add.words) + add.count,
                      [&](std::uint32_t& word) { word += add.value; });
    } else if (name == "set_slowly.kd") {
        const auto set = Read<OfSetSlowly>(arguments);
        std::this_thread::sleep_for(std::chrono::nanoseconds(set.spins));
        while (held) std::this_thread::sleep_for(std::chrono::microseconds(200));
        std::fill_n(OnHost(set.words), set.count, set.value);
    } else if (name == "poke.kd") {
        const auto poke = Read<OfPoke>(arguments);
        OnHost(poke.bytes)[poke.offset] = 1;
    } else {
        return false;
    }
    return true;
}

}  // namespace drv_gpu_lib::test::hsa

void drvgpu_hsa_hold_queues(bool hold) {
    drv_gpu_lib::test::hsa::held = hold;
}
