#pragma once

#include <array>
#include <cstring>

#include "tests/support/device_test.hpp"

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

struct Named {
    const char* name;
    void (*run)(MemoryManager&);
};

inline constexpr std::array<Named, 13> kAll = {{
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
}};

}  // namespace drv_gpu_lib::test::workload
