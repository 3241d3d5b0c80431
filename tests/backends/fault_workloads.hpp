#pragma once

#include <array>
#include <cstring>

#include "src/memory/shared_message.hpp"
#include "tests/support/device_test.hpp"
#include "tests/support/faults.hpp"
#include "tests/support/test_graphs.hpp"

// Short uses of the API that together reach every kind of driver call. Each checks its own result,
// throws if a call fails, and holds nothing afterwards.

namespace drv_gpu_lib::test::workload {

inline constexpr std::size_t kSmall = 3 * kKiB;
/// Enough for several slots under kForcedStaging.
inline constexpr std::size_t kStaged = 130 * kKiB;

inline const Bytes& GetData() {
    static const Bytes data = MakeBytes(kStaged, 7);
    return data;
}

inline void ExpectData(const Source& place, std::size_t bytes) {
    Bytes read(bytes);
    Copy(read.data(), place, bytes);
    EXPECT_EQ(std::memcmp(read.data(), GetData().data(), bytes), 0);
}

inline std::shared_ptr<IMemoryBuffer> Upload(MemoryManager& memory, std::size_t bytes,
                                             const AllocationOptions& options = {}) {
    auto buffer = memory.AllocateBuffer(bytes, options);
    Copy(*buffer, GetData().data(), bytes);
    return buffer;
}

inline void UseEveryType(MemoryManager& memory) {
    for (const MemoryType type : memory.GetBackend().GetDeviceInfo().memory_types) {
        ExpectData(*Upload(memory, kSmall, {type}), kSmall);
    }
}

inline void UseUnpooledMemory(MemoryManager& memory) {
    GPUBuffer direct(&memory.GetBackend(), kSmall);
    const auto dedicated = Upload(memory, kSmall, {MemoryType::Device, {}, MemoryFlags::Dedicated});
    CopyAsync(direct, *dedicated, kSmall);
    ExpectData(direct, kSmall);
    CopyAsync(*dedicated, direct, kSmall);
}

inline void CrossStreams(MemoryManager& memory) {
    const Stream first(memory.GetBackend(), {/*timing=*/true});
    const Stream second(memory.GetBackend());
    const auto pinned = Upload(memory, kSmall, {MemoryType::Shared});
    const auto device = memory.AllocateBuffer(kSmall, first);
    const Event start = first.Record();
    const Event sent = CopyAsync(*device, *pinned, kSmall, first);
    const auto result = memory.AllocateBuffer(kSmall, second);
    CopyAsync(*result, *device, kSmall, second);
    EXPECT_GE(sent.GetSecondsSince(start), 0);
    ExpectData(*result, kSmall);
    CopyAsync(*pinned, *result, kSmall, first);
}

inline void UseForeignStreams(MemoryManager& memory) {
    const Stream owner(memory.GetBackend());
    const StreamRef bare = StreamRef::FromNative(owner.GetNative());
    const auto buffer = memory.AllocateBuffer(kSmall);
    {
        const Stream borrowed = Stream::Borrow(memory.GetBackend(), owner.GetNative());
        CopyAsync(*buffer, GetData().data(), kSmall, borrowed);
    }
    ExpectData(*buffer, kSmall);
    const auto free = [&](void* pointer) { memory.Free(pointer); };
    const std::unique_ptr<void, decltype(free)> raw(memory.Allocate(kSmall, bare), free);
    FillAsync(DevicePointer{memory.GetBackend(), raw.get()}, kSmall, 0, bare);
}

inline void CopyThroughStaging(MemoryManager& memory) {
    ExpectData(*Upload(memory, kStaged), kStaged);
}

inline void CopyShapes(MemoryManager& memory) {
    const PitchedBuffer image = AllocatePitched(memory, {100, 4, 2});
    Copy(PitchedCopy{*image.buffer, image.pitch, GetData().data(), {}, image.extent});
    const auto packed = memory.AllocateBuffer(800);
    Copy(PitchedCopy{*packed, {}, *image.buffer, image.pitch, image.extent});
    const auto spread = memory.AllocateBuffer(kSmall);
    CopyBatch({{*spread, *packed, 300}, {{*spread, 300}, {*packed, 300}, 500}});
    CopyBatch({{{*spread, 800}, &GetData()[800], 100}, {{*spread, 900}, &GetData()[900], 100}});
    ExpectData(*spread, 1000);
}

inline void ScatterPieces(MemoryManager& memory) {
    const auto device = memory.AllocateBuffer(kSmall);
    for (const std::size_t phase : {0U, 100U}) {
        std::vector<CopyItem> items;
        for (std::size_t at = phase; at < 1600; at += 200) {
            items.push_back({{*device, at}, &GetData()[at], 100});
        }
        CopyBatch(items);
    }
    ExpectData(*device, 1600);
}

inline void StreamFramesFromASlice(MemoryManager& memory) {
    const Stream stream(memory.GetBackend(),
                        {false, GetStreamPriorities(memory.GetBackend()).highest, true});
    const auto slice = MakeSlice(*Upload(memory, kSmall), {}, stream);
    SetOwnStream(*slice, {});
    PipelineOptions options{1, 0, kSmall, 1, nullptr};
    options.overlap_records = 3;
    FramePipeline pipeline(memory, [](const PipelineChunk& /*chunk*/) {}, ExpectData, options);
    pipeline.PushFrame(*slice, kSmall);
    pipeline.Flush();
}

inline void FillPatterns(MemoryManager& memory) {
    const auto buffer = memory.AllocateBuffer(48, {MemoryType::Device, {}, MemoryFlags::Zeroed});
    Fill(*buffer, 12, std::uint16_t{0x0102});
    Fill({*buffer, 12}, 12, std::uint32_t{0x01020304});
    Fill({*buffer, 24}, 12, {"abc", 3});
    Words words(12);
    Copy(words.data(), *buffer, 48);
    EXPECT_EQ(words, (Words{0x01020102, 0x01020102, 0x01020102, 0x01020304, 0x01020304, 0x01020304,
                            0x61636261, 0x62616362, 0x63626163, 0, 0, 0}));
}

inline void HandOver(MemoryManager& memory) {
    const auto source = Upload(memory, kSmall);
    for (const MemoryType type : {MemoryType::Shared, MemoryType::SVM}) {
        if (!memory.GetBackend().GetDeviceInfo().Supports(type)) continue;
        const auto buffer = memory.AllocateBuffer(kSmall, type);
        buffer->Unmap();
        CopyAsync(*buffer, *source, kSmall);
        if (!buffer->Map()) throw DeviceError(GetLastError());
        EXPECT_EQ(std::memcmp(buffer->GetMappedPointer(), GetData().data(), kSmall), 0);
        buffer->Unmap();
    }
}

inline void WrapForeignMemory(MemoryManager& memory) {
    IBackend& backend = memory.GetBackend();
    const auto owner = Upload(memory, kSmall);
    if (owner->GetCLMem() != nullptr) {
        ExternalCLBufferAdapter adapter(&backend, owner->GetCLMem(), kSmall);
        ExpectData(adapter, kSmall);
        return;
    }
    ExternalPointerAdapter adapter(&backend, owner->Data(), kSmall);
    Bytes host(kSmall);
    const HostRegistration registration(backend, host.data(), kSmall);
    CopyAsync(host.data(), adapter, kSmall).Wait();
    ExpectData(host.data(), kSmall);
}

inline void RunThroughPipeline(MemoryManager& memory) {
    Bytes output(kSmall);
    const auto pass_on = [](const PipelineChunk& chunk) {
        CopyAsync(chunk.output, chunk.input, chunk.records, chunk.stream);
    };
    RunPipeline(memory, output.data(), GetData().data(), kSmall, pass_on, {1, 1, kKiB, 2, nullptr});
    ExpectData(output.data(), kSmall);
}

inline void GrowAndTrim(MemoryManager& memory) {
    const Stream stream(memory.GetBackend());
    FillAsync(*memory.AllocateBuffer(5 * kMiB, stream), kSmall, 0, stream);
    EXPECT_GT(memory.GetAvailableMemory(), 0U);
    memory.Trim();
    const auto kept = Upload(memory, kSmall);
    memory.Synchronize();
    ExpectData(*kept, kSmall);
}

[[nodiscard]] inline bool HasVirtualMemory(IBackend& backend) {
    auto* const memory = backend.Find<IVirtualMemory>();
    return memory != nullptr && memory->GetPageSize() != 0;
}

/// A failure must leave the pool as it was, so the call is then simply made again.
inline void SuspendAndResume(MemoryManager& memory) {
    MemoryPool pool(memory);
    const auto small = Upload(pool, kSmall);
    if (!HasVirtualMemory(memory.GetBackend())) return;
    const auto growable = pool.AllocateGrowable(kGiB);
    const auto change = [&](const std::function<void()>& call) {
        const std::optional<SuspendMode> mode = pool.GetSuspendMode();
        const std::size_t size = growable->GetSize();
        try {
            call();
        } catch (const std::exception&) {
            if (FaultPlan::Get().IsArmed()) throw;
            EXPECT_EQ(pool.GetSuspendMode(), mode);
            EXPECT_EQ(growable->GetSize(), size);
            pool.Resume();
            if (mode != SuspendMode::Discard) ExpectData(*small, kSmall);
            throw;
        }
    };
    for (const std::size_t size : {3 * kMiB, kSmall}) change([&] { growable->Resize(size); });
    Copy(*growable, *small, kSmall);
    for (const SuspendMode mode : {SuspendMode::Keep, SuspendMode::OnHost, SuspendMode::Discard}) {
        ExpectData(*growable, kSmall);
        change([&] { pool.Suspend(mode); });
        change([&] { pool.Resume(); });
    }
}

inline void CaptureTemporaries(MemoryManager& memory) {
    IBackend& backend = memory.GetBackend();
    const auto source = Upload(memory, kSmall);
    fake::Gpu* const gpu = FindDouble(backend);
    if (gpu == nullptr) return;
    const Stream origin(backend);
    const Stream side(backend);
    GPUBuffer result(&backend, kSmall);
    const auto graph = CaptureGraph(backend, origin.GetNative(), [&] {
        auto first = memory.AllocateBuffer(kSmall, origin);
        CopyAsync(*first, *source, kSmall, origin);
        side.WaitFor(origin.Record());
        const auto second = memory.AllocateBuffer(kSmall, {MemoryType::Shared, side});
        CopyAsync(*second, *first, kSmall, side);
        first.reset();
        origin.WaitFor(side.Record());
        const auto third = memory.AllocateBuffer(kSmall, origin);
        CopyAsync(*third, *second, kSmall, origin);
        CopyAsync(result, *third, kSmall, origin);
    });
    graph->Launch(origin.GetNative());
    gpu->FinishStream(0, origin.GetNative(), /*wait=*/true);  // a wait that no plan fails
    ExpectData(result, kSmall);
}

/// The doubles ignore the end of an IPC handle, so changing it makes one of another process.
[[nodiscard]] inline SharedHandle AsFromElsewhere(const SharedHandle& handle,
                                                  detail::SharedMessage::Subject subject) {
    detail::SharedMessage message = detail::DecodeMessage(handle, handle.bytes.size(), subject);
    ++message.pages.handle.back();
    return detail::EncodeMessage(message);
}

inline void Share(MemoryManager& memory) {
    using Subject = detail::SharedMessage::Subject;
    IBackend& backend = memory.GetBackend();
    const auto buffer = Upload(memory, kSmall, {MemoryType::Device, {}, MemoryFlags::Shareable});
    ExpectData(*ImportBuffer(AsFromElsewhere(ExportBuffer(*buffer), Subject::Buffer), memory),
               kSmall);
    if (backend.Find<ISharedEvents>() == nullptr) return;
    const SharedEvent event(backend);
    const SharedEvent same =
        SharedEvent::Import(AsFromElsewhere(event.Export(), Subject::Event), backend);
    event.Record();
    same.EnqueueWait();
    same.Wait();
    EXPECT_TRUE(same.IsReady());
}

struct Named {
    const char* name;
    void (*run)(MemoryManager&);
};

inline constexpr std::array<Named, 16> kAll = {{
    {"UseEveryType", UseEveryType},
    {"UseUnpooledMemory", UseUnpooledMemory},
    {"CrossStreams", CrossStreams},
    {"UseForeignStreams", UseForeignStreams},
    {"CopyThroughStaging", CopyThroughStaging},
    {"CopyShapes", CopyShapes},
    {"ScatterPieces", ScatterPieces},
    {"StreamFramesFromASlice", StreamFramesFromASlice},
    {"FillPatterns", FillPatterns},
    {"HandOver", HandOver},
    {"WrapForeignMemory", WrapForeignMemory},
    {"RunThroughPipeline", RunThroughPipeline},
    {"GrowAndTrim", GrowAndTrim},
    {"SuspendAndResume", SuspendAndResume},
    {"CaptureTemporaries", CaptureTemporaries},
    {"Share", Share},
}};

}  // namespace drv_gpu_lib::test::workload
