#include <cstring>
#include <utility>

#include "tests/support/fake_drivers.hpp"
#include "tests/support/test_kernels.hpp"

namespace drv_gpu_lib::test::fake {
namespace {

class QueuedKernels final : public tools::Kernels {
public:
    QueuedKernels(Gpu& gpu, int device) : gpu_(gpu), device_(device) {}

    void Run(const std::string& name, const tools::Launch& launch,
             const std::vector<tools::KernelArgument>& arguments) override {
        const auto read = [&](std::size_t index) {
            std::uint64_t value = 0;
            std::memcpy(&value, arguments.at(index).GetBytes(), sizeof value);
            return value;
        };
        const bool poke = name == "poke";
        const void* const memory = ToPointer(read(0) + (poke ? read(1) : 0));
        const std::size_t bytes = poke ? 1 : read(1) * sizeof(std::uint32_t);
        const std::chrono::microseconds duration(name == "set_slowly" ? read(3) : 0);
        const auto enqueue = [&](void* stream, std::function<void()> work) {
            const Status status =
                gpu_.Launch(device_, stream, memory, bytes, duration, std::move(work));
            if (status != Success) throw DeviceError("the launch of " + name + " failed", status);
        };
        EmulateTestKernels(enqueue)->Run(name, launch, arguments);
    }

private:
    Gpu& gpu_;
    int device_;
};

}  // namespace

std::unique_ptr<tools::Kernels> MakeKernels(Gpu& gpu, int device) {
    return std::make_unique<QueuedKernels>(gpu, device);
}

}  // namespace drv_gpu_lib::test::fake
