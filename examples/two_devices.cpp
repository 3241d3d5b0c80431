// Splits an array among all devices of a backend. With only one, it is opened twice to stand for
// two.

#include <numeric>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"
#include "example.hpp"
#include "kernels/kernels.hpp"

int main() {
    return example::Run([] {
        using namespace drv_gpu_lib;
        std::vector<DrvGPU> devices = OpenAllDevices();
        if (devices.size() == 1)
            devices.emplace_back(devices[0].GetBackend().GetType(), 0).Initialize();

        constexpr std::size_t kShare = 1 << 18;
        const Buffer<std::uint32_t> numbers(PickMostFreeMemory(devices).GetMemoryManager(),
                                            devices.size() * kShare,
                                            {MemoryType::Shared, {}, MemoryFlags::Portable});
        std::iota(numbers.Data(), numbers.Data() + numbers.GetCount(), 0U);

        std::vector<std::unique_ptr<tools::Kernels>> kernels;
        std::vector<Buffer<std::uint32_t>> shares;
        for (const DrvGPU& device : devices) {
            kernels.push_back(tools::Kernels::Compile(
                device.GetBackend(),
                "KERNEL void triple(GLOBAL u32* numbers) { numbers[GLOBAL_ID] *= 3; }"));
            shares.emplace_back(device.GetMemoryManager(), kShare);
        }
        // Every device has its work before any result is asked for.
        for (std::size_t i = 0; i < devices.size(); ++i) {
            CopyAsync(shares[i], numbers.View(i * kShare, kShare), shares[i].GetSize());
            kernels[i]->Run("triple", {kShare}, {*shares[i]});
        }
        for (std::size_t i = 0; i < devices.size(); ++i) {
            CopyAsync(numbers.View(i * kShare, kShare), shares[i], shares[i].GetSize());
            std::cout << "share " << i << ": " << devices[i].GetBackend().Describe() << '\n';
        }

        std::uint32_t original = 0;
        for (const std::uint32_t number : numbers.Map())
            example::Check(number == 3 * original++, "each number tripled");
    });
}
