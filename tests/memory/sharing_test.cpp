// Sharing within one process. tests/programs/sharing_processes.cpp has two.

#include "src/memory/shared_message.hpp"
#include "tests/support/device_test.hpp"
#include "tests/support/sockets.hpp"

namespace drv_gpu_lib::test {
namespace {

constexpr AllocationOptions kShareable{MemoryType::Device, {}, MemoryFlags::Shareable};

class Sharing : public DeviceTest {
protected:
    void SetUp() override {
        DeviceTest::SetUp();
        if (IsSkipped() || HasFatalFailure()) return;
        auto* const sharing = Backend().Find<ISharedMemory>();
        if (sharing->GetSharedPageSize() != 0) return;
        EXPECT_THAT(MessageOf<Unsupported>([&] { return Memory().AllocateBuffer(1, kShareable); }),
                    HasSubstr("Copy"));
        EXPECT_THAT(MessageOf<Unsupported>(
                        [&] { return ShareBuffer(*Memory().AllocateBuffer(1), Memory()); }),
                    HasSubstr("Copy"));
        GTEST_SKIP() << "the device shares no memory of its own";
    }

    /// Checks that each sees what the other writes.
    static void ExpectSamePages(IMemoryBuffer& first, IMemoryBuffer& second) {
        ASSERT_EQ(first.GetSize(), second.GetSize());
        for (const auto& [writer, reader] : {std::pair(&first, &second), {&second, &first}}) {
            const Bytes data = MakeBytes(first.GetSize(), writer == &first ? 1 : 2);
            Copy(*writer, data.data(), data.size());
            EXPECT_TRUE(SameBytes(ReadBytes(*reader), data));
        }
    }
};
DRVGPU_RUN_ON_ALL(Sharing);

TEST_P(Sharing, ThePagesBehindAPooledBlockCanBeMappedAgain) {
    auto* const pages = Backend().Find<IPageExport>();
    if (pages == nullptr) GTEST_SKIP() << "the backend does not export its pool's pages";
    const auto before = Memory().AllocateBuffer(3 * kMiB);
    const auto buffer = Memory().AllocateBuffer(4 * kMiB);
    const Bytes data = MakeBytes(buffer->GetSize());
    Copy(*buffer, data.data(), data.size());

    const PageRun run = pages->ExportPages(buffer->Data(), data.size());
    const Allocation again = pages->ImportPages(run.pages);
    for (const SharedPages& part : run.pages) EXPECT_EQ(close(part.descriptor), 0);
    Bytes read(data.size());
    Copy(read.data(),
         DevicePointer{Backend(), static_cast<std::byte*>(again.block.pointer) + run.offset},
         read.size());
    EXPECT_TRUE(SameBytes(read, data));
    EXPECT_THROW(static_cast<void>(pages->ExportPages(read.data(), 1)), Unsupported);
}

TEST_P(Sharing, ShareablePagesAreZeroCountedAndNeverRecycled) {
    for (const bool checking : {false, true}) {
        MemoryOptions options;
        options.checking = checking;
        Configure(options);
        auto buffer = Memory().AllocateBuffer(2 * kMiB, kShareable);
        EXPECT_TRUE(SameBytes(ReadBytes(*buffer), Bytes(2 * kMiB)));
        EXPECT_EQ(Memory().GetReservedMemory(), 2 * kMiB);
        Fill(*buffer, 2 * kMiB, std::uint8_t{7});
        const auto view = ImportBuffer(ExportBuffer(*buffer), Memory());
        EXPECT_EQ(Memory().GetAllocationCount(), 1U);
        buffer.reset();
        Memory().Synchronize();
        EXPECT_EQ(Memory().GetReservedMemory(), 0U);
        EXPECT_TRUE(
            SameBytes(ReadBytes(*Memory().AllocateBuffer(2 * kMiB, kShareable)), Bytes(2 * kMiB)));
        EXPECT_TRUE(SameBytes(ReadBytes(*view), Bytes(2 * kMiB, 7)));
    }
}

TEST_P(Sharing, EveryKindOfUnixSocketCarriesABufferAndCarriesItOn) {
    const auto buffer = Memory().AllocateBuffer(1001, kShareable);
    for (const int type : {SOCK_STREAM, SOCK_SEQPACKET, SOCK_DGRAM}) {
        const SocketPair pair(type);
        for (int twice = 0; twice < 2; ++twice) SendBuffer(pair.sender.Get(), *buffer);
        const auto first = ReceiveBuffer(pair.receiver.Get(), Memory());
        SendBuffer(pair.sender.Get(), *first);
        for (int twice = 0; twice < 2; ++twice)
            ExpectSamePages(*buffer, *ReceiveBuffer(pair.receiver.Get(), Memory()));
    }
}

TEST_P(Sharing, AnEmptyBufferTravelsAsAFullOneDoes) {
    const SocketPair pair;
    auto buffer = ShareBuffer(*Memory().AllocateBuffer(0, kShareable), Memory());
    for (int hop = 0; hop < 2; ++hop) {
        SendBuffer(pair.sender.Get(), *buffer);
        buffer = ReceiveBuffer(pair.receiver.Get(), Memory());
        EXPECT_EQ(buffer->GetSize(), 0U);
        EXPECT_EQ(buffer->GetType(), MemoryType::Device);
    }
    EXPECT_EQ(Memory().GetAllocationCount(), 0U);
}

TEST_P(Sharing, BuffersThatAreDroppedOnABusyStreamKeepOnlyAFewDescriptors) {
    const auto sent = Memory().AllocateBuffer(64, kShareable);
    const SharedHandle handle = ExportBuffer(*sent);
    for (const bool imported : {false, true}) {
        Memory().Synchronize();
        const std::ptrdiff_t before = CountDescriptors();
        SetSlowly(*sent, 16, 1, nullptr);
        for (int round = 0; round < 150; ++round) {
            static_cast<void>(imported ? ImportBuffer(handle, Memory())
                                       : Memory().AllocateBuffer(64, kShareable));
            ASSERT_LE(CountDescriptors() - before, 80);
        }
    }
}

TEST_P(Sharing, SendingComesAfterTheWorkOnTheBuffer) {
    const Stream stream(Backend());
    const auto buffer =
        Memory().AllocateBuffer(64, {MemoryType::Device, stream, MemoryFlags::Shareable});
    SetSlowly(*buffer, 16, 7, stream.GetNative());
    EXPECT_EQ(ReadWords(*ShareBuffer(*buffer, Memory())), Words(16, 7));
}

TEST_P(Sharing, AnEventOrdersLaterWork) {
    if (IsOpenCl()) {
        EXPECT_THROW(SharedEvent{Backend()}, Unsupported);
        return;
    }
    const Stream producer(Backend());
    const Stream consumer(Backend());
    const auto buffer =
        Memory().AllocateBuffer(64, {MemoryType::Device, producer, MemoryFlags::Shareable});
    const auto view = ShareBuffer(*buffer, Memory());
    SetOwnStream(*view, consumer);
    const SocketPair pair;
    const SharedEvent written(Backend());
    SendEvent(pair.sender.Get(), written);
    const SharedEvent same = ReceiveEvent(pair.receiver.Get(), Backend());
    EXPECT_TRUE(same.IsReady());

    SetSlowly(*buffer, 16, 7, producer.GetNative());
    written.Record(producer);
    same.EnqueueWait(consumer);
    Add(*view, 16, 1, consumer.GetNative());
    EXPECT_EQ(ReadWords(*view), Words(16, 8));
    same.Wait();
    EXPECT_THAT(
        MessageOf<InvalidArgument>([&] { return ImportBuffer(written.Export(), Memory()); }),
        HasSubstr("not that of a buffer"));
}

TEST_P(Sharing, OnlyAWholeShareableBufferIsTaken) {
    const auto refusal = [](const std::shared_ptr<IMemoryBuffer>& buffer) {
        return MessageOf<InvalidArgument>([&] { return ExportBuffer(*buffer); });
    };
    EXPECT_THAT(refusal(Memory().AllocateBuffer(64)), HasSubstr("MemoryFlags::Shareable"));
    EXPECT_THAT(refusal(Memory().AllocateBuffer(0)), HasSubstr("MemoryFlags::Shareable"));
    EXPECT_THAT(refusal(MakeSlice(*Memory().AllocateBuffer(64, kShareable), {0, 8}, {})),
                HasSubstr("slice"));
    for (const AllocationOptions& options :
         {AllocationOptions{MemoryType::Shared, {}, MemoryFlags::Shareable},
          {MemoryType::Device, {}, MemoryFlags::Shareable | MemoryFlags::HostFallback},
          {MemoryType::Device, {}, MemoryFlags::Shareable, kMiB}}) {
        EXPECT_THROW(static_cast<void>(Memory().AllocateBuffer(64, options)), InvalidArgument);
    }
    SetBudget(4 * kMiB);
    EXPECT_THROW(static_cast<void>(Memory().AllocateBuffer(5 * kMiB, kShareable)), OutOfMemory);
}

TEST_P(Sharing, AHandleThatLiesIsRefusedAndLeaksNothing) {
    using detail::SharedMessage;
    const auto buffer = Memory().AllocateBuffer(4 * kMiB, kShareable);
    const SharedHandle handle = ExportBuffer(*buffer);
    const SharedMessage truth =
        detail::DecodeMessage(handle, handle.bytes.size(), SharedMessage::Subject::Buffer);
    const SocketPair other_file;
    const std::ptrdiff_t descriptors = CountDescriptors();
    const auto open = [&](const std::function<void(SharedMessage&)>& change) {
        SharedMessage lie = truth;
        change(lie);
        return ImportBuffer(detail::EncodeMessage(lie), Memory());
    };

    EXPECT_THROW(open([](SharedMessage& lie) { ++lie.size; }), InvalidArgument);
    for (const std::size_t size : {2 * kMiB, 6 * kMiB, (4 * kMiB) + 1, std::size_t{1} << 46U}) {
        EXPECT_THROW(open([&](SharedMessage& lie) { lie.size = lie.pages.size = size; }),
                     InvalidArgument)
            << size;
    }
    const SharedKind foreign =
        truth.pages.kind == SharedKind::Hip ? SharedKind::Host : SharedKind::Hip;
    EXPECT_THROW(open([&](SharedMessage& lie) { lie.pages.kind = foreign; }), Unsupported);
    if (truth.pages.kind != SharedKind::Host) {
        EXPECT_THAT(MessageOf<Unsupported>(
                        [&] { open([](SharedMessage& lie) { lie.device = "PCI 1:2"; }); }),
                    HasSubstr("another device"));
    }
    if (truth.pages.descriptor >= 0) {
        for (const int descriptor : {-1, 100'000, other_file.sender.Get()}) {
            EXPECT_THROW(open([&](SharedMessage& lie) { lie.pages.descriptor = descriptor; }),
                         InvalidArgument);
        }
    }
    EXPECT_EQ(CountDescriptors(), descriptors);
    ExpectSamePages(*buffer, *open([](SharedMessage& /*lie*/) {}));
}

TEST_P(Sharing, AnotherApiOnTheSameDeviceGetsTheSamePages) {
    std::size_t pairs = 0;
    for (const BackendType type : {BackendType::CPU, BackendType::OPENCL}) {
        std::vector<DrvGPU> others;
        detail::Succeeds([&] { others = OpenAllDevices(type); });  // The backend may be absent.
        for (const DrvGPU& other : others) {
            SCOPED_TRACE(other.GetBackend().Describe());
            const DeviceInfo& ours = Backend().GetDeviceInfo();
            const DeviceInfo& theirs = other.GetDeviceInfo();
            const bool same = ours.integrated ? theirs.integrated
                                              : GetParam() == "CUDA" && theirs.name == ours.name;
            auto buffer = Memory().AllocateBuffer(kMiB + 4, kShareable);
            if (!same) {
                EXPECT_THAT(MessageOf<Unsupported>(
                                [&] { return ShareBuffer(*buffer, other.GetMemoryManager()); }),
                            HasSubstr("Copy"));
                continue;
            }
            // Some runtimes keep a copy of host memory, which the backend finds out.
            if (ours.integrated &&
                !other.GetBackend().Find<ISharedMemory>()->CanOpen(SharedKind::Host))
                continue;
            auto view = ShareBuffer(*buffer, other.GetMemoryManager());
            EXPECT_EQ(view->GetCLMem() != nullptr, type == BackendType::OPENCL);
            ExpectSamePages(*buffer, *view);
            // OpenCL holds imported memory only from a use to the next wait.
            const IMapping* const imported = detail::GetStorage(*view)->GetBlock().mapping;
            EXPECT_EQ(imported != nullptr, !ours.integrated);
            FillAsync(*view, 64, std::uint32_t{5});
            EXPECT_TRUE(imported == nullptr || !imported->IsMapped());
            view->Wait();
            Fill(*view, 64, std::uint32_t{1});
            EXPECT_TRUE(imported == nullptr || imported->IsMapped());
            Add(*buffer, 16, 2);
            buffer->Wait();
            buffer.reset();
            Memory().Synchronize();
            EXPECT_EQ(ReadWords(*view).at(15), 3U);
            ++pairs;
        }
    }
    EXPECT_EQ(pairs != 0, GetParam() == "CUDA" || Backend().GetDeviceInfo().integrated);
}

}  // namespace
}  // namespace drv_gpu_lib::test
