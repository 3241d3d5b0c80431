// The host reads a source itself on several routes, and must not do so before queued work has
// written it.

#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

class CopyOrder : public DeviceTest {
protected:
    static constexpr std::size_t kCount = 20'000;
    static constexpr std::size_t kBytes = kCount * sizeof(std::uint32_t);

    /// A Device buffer that a slow kernel on `stream` is setting to `value`.
    [[nodiscard]] std::shared_ptr<IMemoryBuffer> MakeLate(std::uint32_t value, StreamRef stream,
                                                          void* native) {
        auto buffer = Memory().AllocateBuffer(kBytes, stream);
        SetSlowly(*buffer, kCount, value, native);
        return buffer;
    }

private:
    ScopedTransferOptions staging_{kForcedStaging};
};
DRVGPU_RUN_ON_ALL(CopyOrder);

TEST_P(CopyOrder, HostMemoryIsReadAfterItsOwnersDownload) {
    const Stream other(Backend());
    const auto result = Memory().AllocateBuffer(kBytes);
    Words host(kCount);
    ExternalPointerAdapter adapter(&Backend(), host.data(), kBytes);
    const std::vector<std::function<void()>> copies = {
        [&] { Copy(*result, adapter, kBytes); }, [&] { CopyBatch({{*result, adapter, kBytes}}); },
        [&] { CopyAsync(*result, adapter, kBytes); },
        [&] { CopyAsync(*result, adapter, kBytes, other); }};
    std::uint32_t value = 0;
    for (const std::function<void()>& copy : copies) {
        const auto late = MakeLate(++value, {}, nullptr);
        StreamRef().Resolve(Backend())->GetQueue().Copy({Space::Pageable, host.data(), 0},
                                                        {Space::Device, late->Data(), 0}, kBytes);
        copy();
        EXPECT_TRUE(ReadWords(*result) == Words(kCount, value)) << "copy " << value;
    }
}

TEST_P(CopyOrder, ARegisteredHostBufferIsCopiedInOrderAndAsynchronously) {
    if (IsOpenCl()) GTEST_SKIP() << "OpenCL cannot register memory";
    const Stream stream(Backend());
    const auto result = Memory().AllocateBuffer(kBytes, stream);
    GPUBuffer host(&Backend(), kBytes, MemoryType::Host);
    const HostRegistration pinned(Backend(), host.Data(), kBytes);
    const auto late = MakeLate(4, stream, stream.GetNative());
    Stall(stream.GetNative(), 3);
    CopyAsync(host, *late, kBytes, stream);
    const Event done =
        CopyBatchAsync({{*result, host, 4}, {{*result, 4}, {host, 4}, kBytes - 4}}, stream);
    ExpectEarlyPoll(done.IsReady());
    EXPECT_TRUE(ReadWords(*result) == Words(kCount, 4));
}

TEST_P(CopyOrder, APlainPointerToCoherentMemoryIsReadInStreamOrder) {
    if (!Backend().GetDeviceInfo().sharing.fine_grain) GTEST_SKIP() << "no memory is coherent";
    const Stream stream(Backend());
    const auto result = Memory().AllocateBuffer(kBytes);
    std::uint32_t value = 0;
    for (const MemoryType type : {MemoryType::Shared, MemoryType::SVM, MemoryType::Unified}) {
        const auto middle = Memory().AllocateBuffer(kBytes, type);
        CopyAsync(*middle, *MakeLate(++value, stream, stream.GetNative()), kBytes, stream);
        CopyAsync(*result, middle->Data(stream), kBytes, stream);
        EXPECT_TRUE(ReadWords(*result) == Words(kCount, value)) << ToString(type);
    }
}

TEST_P(CopyOrder, APipelineFromAPlainPointerFollowsTheDefaultStream) {
    void* const pinned = Memory().Allocate(kBytes, {MemoryType::Shared});
    CopyAsync(pinned, *MakeLate(8, {}, nullptr), kBytes);
    Words result(kCount);
    EXPECT_THAT(MessageOf<InvalidArgument>([&] { CopyAsync(result.data(), pinned, kBytes); }),
                HasSubstr("pass a Stream"));
    RunPipeline(Memory(), result.data(), pinned, kBytes, [](const PipelineChunk& /*chunk*/) {});
    EXPECT_TRUE(result == Words(kCount, 8));
    Memory().Free(pinned);
}

}  // namespace
}  // namespace drv_gpu_lib::test
