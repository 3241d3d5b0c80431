#include "tests/support/device_test.hpp"
#include "tests/support/temporary_folder.hpp"
#include "tools/trace/trace.hpp"

namespace drv_gpu_lib::test {
namespace {

class TracedCopies : public DeviceTest {
protected:
    void SetUp() override {
        DeviceTest::SetUp();
        if (IsSkipped() || HasFatalFailure()) return;
        MemoryOptions options;
        options.trace_path = folder_.GetPath("run.csv");
        Configure(options);
    }

    [[nodiscard]] tools::Trace Read() const {
        Memory().Synchronize();
        return tools::ReadTrace(folder_.GetPath("run.csv"));
    }

    /// "100 direct pinned>device" for each.
    [[nodiscard]] std::vector<std::string> ListCopies() const {
        std::vector<std::string> copies;
        for (const tools::TraceCopy& copy : Read().copies) {
            copies.push_back(std::to_string(copy.bytes) + " " + ToString(copy.kind.route) + " " +
                             std::string(ToString(copy.kind.from)) + ">" +
                             std::string(ToString(copy.kind.to)));
        }
        return copies;
    }

    [[nodiscard]] const TemporaryFolder& Folder() const { return folder_; }

private:
    TemporaryFolder folder_;
};
DRVGPU_RUN_ON_ALL(TracedCopies);

TEST_P(TracedCopies, EachCallIsOneRowWithItsRouteAndItsEnds) {
    const ScopedTransferOptions staging(kForcedStaging);
    Bytes host = MakeBytes(100'000);
    const auto device = Memory().AllocateBuffer(host.size());
    const auto other = Memory().AllocateBuffer(host.size());
    const auto pinned = Memory().AllocateBuffer(host.size(), MemoryType::Shared);
    device->CopyFromHost(host.data(), host.size());
    device->CopyToHost(host.data(), 100);
    Copy(*device, pinned->Data(), 200);
    CopyAsync(*pinned, *device, 300).Wait();
    Copy(*other, *device, 400);
    Copy(PitchedCopy{*device, {100}, *pinned, {200}, {50, 10}});
    CopyBatch({{*device, host.data(), 250}, {{*device, 1000}, &host[500], 350}});
    ReadFile(*device, Folder().Write("data", std::string(700, 'x')));
    Backend().MemcpyDeviceToHost(host.data(), detail::GetStorage(*device)->GetBlock().pointer, 800);
    EXPECT_THAT(ListCopies(), ::testing::ElementsAre(
                                  "100000 staged pageable>device", "100 direct device>pageable",
                                  ::testing::StartsWith("200 direct "), "300 direct device>pinned",
                                  "400 on_device device>device", "500 direct pinned>device",
                                  "600 staged pageable>device", "700 staged file>device",
                                  "800 direct device>pageable"));
    if (Backend().GetDeviceInfo().is_gpu) {
        EXPECT_EQ(ListCopies().at(2), "200 direct pinned>device");
    }
}

TEST_P(TracedCopies, ABatchOfPlainPointersToPinnedMemoryIsNotCalledPageable) {
    if (!Backend().GetDeviceInfo().is_gpu) GTEST_SKIP() << "no driver tells pinned memory apart";
    const auto device = Memory().AllocateBuffer(1000);
    const auto pinned = Memory().AllocateBuffer(1000, MemoryType::Shared);
    CopyBatch({{*device, pinned->Data(), 100}, {{*device, 500}, pinned->Data<char>() + 200, 100}});
    EXPECT_THAT(ListCopies(), ::testing::ElementsAre(::testing::EndsWith("pinned>device")));
}

TEST_P(TracedCopies, HaveTheirTagTheirTimeAndTheSpeedOfAnyLink) {
    StreamOptions timing;
    timing.timing = true;
    const Stream stream(Backend(), timing);
    const auto device = Memory().AllocateBuffer(4 * kMiB);
    const auto pinned = Memory().AllocateBuffer(4 * kMiB, MemoryType::Shared);
    {
        const ScopedTag tag("frames");
        Copy(*device, *pinned, 4 * kMiB);
        CopyAsync(*pinned, *device, 4 * kMiB, stream);
    }
    const tools::Trace trace = Read();
    ASSERT_EQ(trace.copies.size(), 2U);
    const DeviceInfo& info = Backend().GetDeviceInfo();
    for (const tools::TraceCopy& copy : trace.copies) {
        EXPECT_EQ(trace.tags.at(copy.tag), "frames");
        EXPECT_GT(copy.duration_ns, 0U);
        EXPECT_EQ(copy.link_bytes_per_s != 0, info.is_gpu && !info.integrated);
    }
}

TEST_P(TracedCopies, APipelinesAreRecordedToo) {
    const Bytes data = MakeBytes(4096);
    PipelineOptions options;
    options.chunk_bytes = 1024;
    FramePipeline pipeline(
        Memory(), [](const PipelineChunk& /*chunk*/) {},
        [](const void* /*data*/, std::size_t /*bytes*/) {}, options);
    pipeline.Push(data.data(), data.size());
    pipeline.Flush();
    std::size_t up = 0;
    std::size_t down = 0;
    for (const tools::TraceCopy& copy : Read().copies) {
        up += copy.kind.IsUpload() ? copy.bytes : 0;
        down += copy.kind.IsDownload() ? copy.bytes : 0;
    }
    EXPECT_EQ(std::pair(up, down), std::pair(data.size(), data.size()));
}

TEST_P(TracedCopies, NoneIsRecordedThatFailedOrCameAfterTheManager) {
    GPUBuffer device(&Backend(), 100);
    const Bytes data = MakeBytes(200);
    EXPECT_THROW(Copy(device, data.data(), 200), InvalidArgument);
    Configure({});
    Copy(device, data.data(), 100);
    EXPECT_THAT(ListCopies(), ::testing::IsEmpty());
}

}  // namespace
}  // namespace drv_gpu_lib::test
