#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "tests/support/device_test.hpp"
#include "tests/support/fake_drivers.hpp"

namespace drv_gpu_lib::test {

/// Plays a framework on the CUDA double: it makes streams of its own, which the library knows only
/// by their handles, and launches kernels on raw pointers.
class FrameworkTest : public DeviceTest {
protected:
    /// Under a budget of this size, each block of this size needs the memory of the one before.
    static constexpr std::size_t kBlock = 8 * kMiB;

    void TearDown() override {
        while (!streams_.empty()) DestroyStream(streams_.back().first);
        DeviceTest::TearDown();
    }

    /// It is not ordered against the default stream, and lasts until the test ends. Its device must
    /// be open for as long.
    [[nodiscard]] CUstream_st* NewStream(int device = 0) {
        void* stream = nullptr;
        EXPECT_EQ(Gpu().CreateStream(device, /*blocking=*/false, &stream), fake::Success);
        streams_.emplace_back(stream, device);
        return static_cast<CUstream_st*>(stream);
    }
    void DestroyStream(void* stream) {
        const auto entry = Find(stream);
        EXPECT_EQ(Gpu().DestroyStream(entry->second, stream), fake::Success);
        streams_.erase(entry);
    }
    void Finish(void* stream) {
        EXPECT_EQ(Gpu().FinishStream(Find(stream)->second, stream, /*wait=*/true), fake::Success);
    }

    /// Enqueues a kernel that sets the first word of a block. It is slow, so no poll finds it done.
    void Write(void* block, std::uint32_t value, void* stream, unsigned microseconds = 20'000) {
        const int device = stream == nullptr ? 0 : Find(stream)->second;
        fake::MakeKernels(Gpu(), device)
            ->Run("set_slowly", {1, stream, 1},
                  {tools::KernelArgument::Memory(block), std::size_t{1}, value, microseconds, 0U});
    }
    /// The first word of a block on device 0, after all work there.
    [[nodiscard]] std::uint32_t Read(const void* block) {
        Backend().Synchronize();
        std::uint32_t word = 0;
        Backend().MemcpyDeviceToHost(&word, block, sizeof word);
        return word;
    }
    /// Checks that a write to `block` on `stream` is not undone by work still queued elsewhere. The
    /// double runs only what a wait covers, so work that `stream` does not follow runs after it.
    void ExpectSafeToUse(void* block, void* stream) {
        Write(block, 0xC0FFEE, stream);
        Finish(stream);
        for (const auto& entry : streams_) Finish(entry.first);
        EXPECT_EQ(Read(block), 0xC0FFEEU);
    }

    [[nodiscard]] static const fake::Driver& Driver() { return *fake::FindCuda(); }

private:
    using Streams = std::vector<std::pair<void*, int>>;

    [[nodiscard]] static fake::Gpu& Gpu() { return Driver().gpu; }
    [[nodiscard]] Streams::iterator Find(void* stream) {
        return std::find_if(streams_.begin(), streams_.end(),
                            [&](const auto& entry) { return entry.first == stream; });
    }

    /// Each with its device.
    Streams streams_;
};

}  // namespace drv_gpu_lib::test
