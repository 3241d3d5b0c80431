#pragma once

#include <map>

#include "python/torch/pinned.hpp"
#include "python/torch/plugin.hpp"
#include "tests/support/framework_test.hpp"

namespace drv_gpu_lib::test {

/// Calls the allocator as PyTorch does, on the devices of the CUDA double.
class TorchTest : public FrameworkTest {
protected:
    static constexpr pytorch::PoolId kPool{1, 0};

    void TearDown() override {
        parts_.reset();
        FrameworkTest::TearDown();
    }

    [[nodiscard]] pytorch::Plugin& Plugin() { return parts_->plugin; }
    [[nodiscard]] pytorch::Pinned& Pinned() { return parts_->pinned; }
    [[nodiscard]] MemoryManager& Manager(int device) { return parts_->devices.Get(device); }
    [[nodiscard]] std::size_t CountOpened() const { return opened_.size(); }

    void* Allocate(std::size_t bytes, int device, void* stream, bool lasting = true) {
        return Plugin().Allocate({bytes, {stream, device, lasting}}).pointer;
    }
    void* AllocateIn(pytorch::Scope scope, std::size_t bytes) {
        return Plugin().Allocate({bytes, {}, nullptr, false, scope}).pointer;
    }
    /// A word that says whether the slow kernel, which this puts on `stream`, has run.
    [[nodiscard]] std::shared_ptr<IMemoryBuffer> KeepBusy(void* stream) {
        auto done = Manager(0).AllocateBuffer(4, MemoryType::Shared);
        *done->Data<std::uint32_t>() = 0;
        Write(done->Data(), 1, stream, /*microseconds=*/500'000);  // Sanitizers slow the host.
        return done;
    }
    [[nodiscard]] Stream BorrowForCuPy(void* stream) {
        return detail::BorrowLibraryStream(Manager(0).GetBackend(), detail::Library::CuPy, stream,
                                           /*lasting=*/false);
    }
    void LimitTo(std::size_t bytes) {
        Plugin().SetFraction(0, static_cast<double>(bytes) / fake::Gpu::kMemory);
    }
    void Free(void* pointer) { EXPECT_TRUE(Plugin().Free(pointer, nullptr).has_value()); }
    void RecordStream(void* pointer, void* stream, int device = 0) {
        Plugin().RecordStream(pointer, {stream, device, /*lasting=*/false});
    }
    void BeginPool(void* stream) {
        Plugin().BeginPool({stream, 0}, kPool,
                           [](const pytorch::StreamName& /*any*/) { return true; });
    }
    [[nodiscard]] void* AllocatePinned(std::size_t bytes, void* stream) {
        return Pinned().Allocate(bytes, [&] { return pytorch::StreamName{stream, 0}; });
    }

private:
    struct Parts {
        explicit Parts(TorchTest& test)
            : devices([this, &test](int device) -> MemoryManager& {
                  MemoryOptions options;
                  options.on_out_of_memory = [this, device](const Shortage& /*shortage*/) {
                      return plugin.Relieve(devices.Get(device));
                  };
                  const auto backend = test.opened_.emplace_back(Driver().open(device, nullptr));
                  return gpus.try_emplace(device, backend, options)
                      .first->second.GetMemoryManager();
              }) {}

        std::map<int, DrvGPU> gpus;
        pytorch::Devices devices;
        pytorch::Plugin plugin{devices};
        pytorch::Pinned pinned{devices};
    };

    /// Kept for the streams, which outlive the plug-in.
    std::vector<std::shared_ptr<IBackend>> opened_;
    std::unique_ptr<Parts> parts_ = std::make_unique<Parts>(*this);
};

}  // namespace drv_gpu_lib::test
