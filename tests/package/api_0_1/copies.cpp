// Copies of every shape, pipelines, and memory that someone else allocated.

#include <algorithm>
#include <array>
#include <string_view>
#include <type_traits>
#include <utility>

#include "DrvGPU/memory/copy.hpp"
#include "DrvGPU/memory/external_cl_buffer_adapter.hpp"
#include "DrvGPU/memory/external_pointer_adapter.hpp"
#include "DrvGPU/memory/host_registration.hpp"
#include "DrvGPU/memory/pipeline.hpp"
#include "DrvGPU/memory/pitched_buffer.hpp"
#include "DrvGPU/memory/place.hpp"
#include "DrvGPU/transfer/transfer_options.hpp"
#include "check.hpp"

namespace api {
namespace {

void UsePlaces(MemoryManager& memory) {
    static_assert(std::is_same_v<Destination, Place<void*>> &&
                  std::is_same_v<Source, Place<const void*>>);
    static_assert(!std::is_constructible_v<Source, GPUBuffer*> &&
                  !std::is_constructible_v<Source, const BufferView<int>*>);
    const auto buffer = memory.AllocateBuffer(16);
    const Destination part = Destination(*buffer, 4).Limit(8) + 2;
    CHECK(part.GetBuffer() == buffer.get() && part.GetOffset() == 6 && part.GetLimit() == 6);
    CHECK_THROWS(InvalidArgument, Copy(part, "1234567", 7));

    void* const raw = memory.Allocate(16);
    const DevicePointer device{memory.GetBackend(), raw, 8};
    const Source source = device;
    CHECK(source.GetBackend() == &device.backend && source.GetPointer() == device.pointer);
    CHECK(source.GetOffset() == device.offset);
    const Stream stream(memory.GetBackend());
    std::array<char, 4> text{};
    Copy(device, "abc", 4);
    CopyAsync(part, source, 4).Wait();
    const Event done = CopyAsync(text.data(), {*buffer, 6}, 4, stream);
    done.Wait();
    CHECK(std::string(text.data()) == "abc");
    memory.Free(raw);
}

void UseFillsAndBatches(MemoryManager& memory) {
    const Stream stream(memory.GetBackend());
    const auto buffer = memory.AllocateBuffer(8);
    const Bytes three{1, 2, 3};
    const Pattern pattern(three.data(), three.size());
    CHECK(pattern.data == three.data() && pattern.size == 3);
    Fill(*buffer, 6, pattern);
    FillAsync({*buffer, 6}, 2, std::uint16_t{0x0707}).Wait();
    FillAsync({*buffer, 7}, 1, std::uint8_t{8}, stream).Wait();
    CHECK(Read(*buffer) == Bytes{1, 2, 3, 1, 2, 3, 7, 8});

    const CopyItem item{*buffer, &three[2], 1};
    CHECK(item.dst.GetBuffer() == buffer.get() && item.src.GetPointer() == &three[2]);
    CopyBatch({item, {{*buffer, 1}, &three[2], item.bytes}});
    CopyBatchAsync({{{*buffer, 3}, &three[2], 1}}).Wait();
    CopyBatchAsync({{{*buffer, 4}, &three[2], 1}}, stream).Wait();
    CHECK(Read(*buffer) == Bytes{3, 3, 3, 3, 3, 3, 7, 8});
}

void UseBoxes(MemoryManager& memory) {
    const Stream stream(memory.GetBackend());
    const PitchedBuffer box = AllocatePitched(memory, Extent{10, 3, 2});
    CHECK(box.extent.width == 10 && box.extent.height == 3 && box.extent.depth == 2);
    CHECK(box.pitch.row == 512 && box.pitch.slice == 1536 && box.buffer->GetSize() == 3072);
    CHECK(AllocatePitched(memory, {10}, {MemoryType::Shared, {}, 0, 1024}).pitch.row == 1024);
    const Bytes data = MakeBytes(60);
    Copy(PitchedCopy{*box.buffer, box.pitch, data.data(), Pitch{10, 30}, box.extent});
    CHECK(Read(*box.buffer).at(1536 + 512) == data[40]);

    Bytes back(60);
    PitchedCopy down{nullptr, {}, nullptr, {}, {}};
    down.dst = back.data();
    down.dst_pitch = {};
    down.src = *box.buffer;
    down.src_pitch = box.pitch;
    down.extent = box.extent;
    CopyAsync(down).Wait();
    CHECK(back == data);
    std::fill(back.begin(), back.end(), 0);
    CopyAsync(down, stream).Wait();
    CHECK(back == data);
}

void UseFiles(MemoryManager& memory, const std::string& path) {
    const Bytes data = MakeBytes(100);
    const auto buffer = memory.AllocateBuffer(100);
    WriteFile(path, data.data(), data.size());
    CHECK(ReadFile(*buffer, path) == 100 && Read(*buffer) == data);
    const FileRange range{10, 5};
    CHECK(ReadFile(*buffer, path, range) == range.bytes);
    CHECK(Read(*buffer).front() == data[range.offset]);
}

void UseTransferOptions(MemoryManager& memory) {
    const TransferOptions before = GetTransferOptions();
    CHECK(before.threads == TransferOptions().threads && !before.always_stage);
    SetTransferOptions({2, 4 * kMiB, 32 * kKiB, true});
    const TransferOptions now = GetTransferOptions();
    CHECK(now.threads == 2 && now.staging_limit == 4 * kMiB);
    CHECK(now.staging_threshold == 32 * kKiB && now.always_stage);

    IBackend& backend = memory.GetBackend();
    const TransferStatistics start = GetTransferStatistics(backend);
    CHECK(KeepsBytes(*memory.AllocateBuffer(kMiB)));
    const TransferStatistics end = GetTransferStatistics(backend);
    CHECK(end[Route::Staged] == start[Route::Staged] + (2 * kMiB) && end.staging_bytes > 0);
    CHECK(end.bytes_by_route[2] == end[Route::Staged]);
    backend.Synchronize();
    ReleaseStaging(backend);
    CHECK(GetTransferStatistics(backend).staging_bytes == 0);
    SetTransferOptions(before);
    static_assert(kRoutes[0] == Route::Host && kRoutes[1] == Route::Direct &&
                  kRoutes[2] == Route::Staged && kRoutes[3] == Route::OnDevice &&
                  kRoutes[4] == Route::Peer && kRoutes[5] == Route::Relayed);
    static_assert(std::string_view(ToString(Route::OnDevice)) == "on_device");
}

void UsePipelines(MemoryManager& memory) {
    const Bytes data = MakeBytes(4000);
    Bytes results(4000);
    std::size_t records = 0;
    const PipelineKernel pass_on = [&](const PipelineChunk& chunk) {
        CHECK(chunk.first_record == records);
        records += chunk.records;
        if (&chunk.output == &chunk.input) return;
        CopyAsync(chunk.output, chunk.input, chunk.records * 4, chunk.stream);
    };
    PipelineProgress progress{0, 0};
    PipelineOptions options{4, 4, 1024, 2, nullptr};
    CHECK(options.record_bytes == 4 && options.result_bytes == 4);
    CHECK(options.chunk_bytes == 1024 && options.depth == 2);
    options.on_progress = [&](const PipelineProgress& now) { progress = now; };
    RunPipeline(memory, results.data(), data.data(), data.size(), pass_on, options);
    CHECK(results == data && records == 1000);
    CHECK(progress.done_bytes == 4000 && progress.total_bytes == 4000);
    records = 0;
    results.assign(4000, 0);
    RunPipeline(memory, results.data(), data.data(), data.size(), pass_on);
    CHECK(results == data && records == 4000);

    records = 0;
    results.clear();
    const FramePipeline::Sink keep = [&](const void* bytes, std::size_t count) {
        const auto* const first = static_cast<const std::uint8_t*>(bytes);
        results.insert(results.end(), first, first + count);
    };
    FramePipeline made(memory, pass_on, keep);
    made = FramePipeline(memory, pass_on, keep, options);
    FramePipeline frames(std::move(made));
    frames.Push(data.data(), 1001);
    frames.Push(&data[1001], 2999);
    frames.Flush();
    CHECK(results == data);
}

void UseRegistration(IBackend& backend) {
    Bytes host = MakeBytes(64 * kKiB);
    if (backend.GetType() == BackendType::OPENCL) {
        CHECK_THROWS(Unsupported, HostRegistration(backend, host.data(), host.size()));
        return;
    }
    HostRegistration made(backend, nullptr, 0);
    made = HostRegistration(backend, host.data(), host.size());
    const HostRegistration pinned(std::move(made));
    CHECK(pinned.GetDevicePointer() != nullptr);
    CHECK(pinned.GetDevicePointer<char>() == pinned.GetDevicePointer());
    GPUBuffer device(&backend, host.size());
    CopyAsync(device, host.data(), host.size()).Wait();
    CHECK(Read(device) == host);
}

template <typename Adapter>
void UseVendorAdapter(IBackend& backend, BackendType vendor) {
    static_assert(std::is_base_of_v<ExternalPointerAdapter, Adapter>);
    static_assert(!std::is_constructible_v<Adapter, IBackend*, void*, std::size_t, CUstream_st*>);
    const Stream stream(backend);
    GPUBuffer owner(&backend, 64);
    if (backend.GetType() != vendor) {
        CHECK_THROWS(InvalidArgument, Adapter(&backend, owner.Data(), 64));
        return;
    }
    Adapter plain(&backend, owner.Data(), 64);
    Adapter ordered(&backend, owner.Data(), 64, false, stream);
    CHECK(plain.IsValid() && KeepsBytes(plain) && Read(ordered) == Read(owner));
}

void UseAdapters(IBackend& backend) {
    const Stream stream(backend);
    Bytes host(64);
    void* deleted = nullptr;
    {
        ExternalPointerAdapter plain(&backend, host.data(), host.size());
        CHECK(plain.IsValid() && plain.GetType() == MemoryType::Host);
        CHECK(KeepsBytes(plain) && host == MakeBytes(64));
        ExternalOptions options{{}, std::nullopt, false, nullptr};
        options.stream = stream;
        options.type = MemoryType::Host;
        options.deleter = [&](void* pointer) { deleted = pointer; };
        const ExternalPointerAdapter owning(&backend, host.data(), host.size(), options);
        options.take_ownership = true;
        CHECK_THROWS(InvalidArgument, ExternalPointerAdapter(&backend, host.data(), 64, options));
    }
    backend.Synchronize();
    CHECK(deleted == host.data());
    UseVendorAdapter<ExternalCUDABufferAdapter>(backend, BackendType::CUDA);
    UseVendorAdapter<ExternalHIPBufferAdapter>(backend, BackendType::HIP);

    static_assert(!std::is_constructible_v<ExternalCLBufferAdapter, IBackend*, cl_mem, std::size_t,
                                           cl_command_queue>);
    GPUBuffer owner(&backend, 64);
    cl_mem handle = owner.GetCLMem();
    if (backend.GetType() != BackendType::OPENCL) {
        CHECK_THROWS(InvalidArgument, ExternalCLBufferAdapter(&backend, handle, 64));
        return;
    }
    ExternalCLBufferAdapter plain(&backend, handle, 64);
    ExternalCLBufferAdapter ordered(&backend, handle, 64, false, stream);
    CHECK(plain.IsValid() && plain.GetCLMem() == handle);
    CHECK(KeepsBytes(plain) && Read(ordered) == MakeBytes(64));
    const std::shared_ptr<GPUBuffer> whole = GPUBuffer::FromCLMem(&backend, handle);
    CHECK(Read(*whole) == MakeBytes(64));
}

}  // namespace

void UseCopies(IBackend& backend, const std::string& folder) {
    MemoryManager memory(&backend);
    UsePlaces(memory);
    UseFillsAndBatches(memory);
    UseBoxes(memory);
    UseFiles(memory, folder + "/bytes");
    UseTransferOptions(memory);
    UsePipelines(memory);
    UseRegistration(backend);
    UseAdapters(backend);
}

}  // namespace api
