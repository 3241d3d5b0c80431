#include <algorithm>
#include <cstring>
#include <fstream>
#include <optional>

#include "tools/check/check.hpp"
#include "tools/check/sample.hpp"

namespace drv_gpu_lib::check {
namespace {

// Odd, so that no copy ends on a word, a page or a staging slot.
constexpr std::size_t kSmall = (5 * kKiB) + 1;
constexpr std::size_t kLarge = (3 * kMiB) + 1;

/// What each copy check starts with.
struct Bench {
    explicit Bench(const Subject& tested)
        : subject(tested), backend(*tested.backend), memory(&backend, GetCheckMemoryOptions()) {}

    const Subject& subject;
    IBackend& backend;
    MemoryManager memory;
    Stream stream{backend};
};

std::string DescribeEnds(const Sample& dst, const Sample& src) {
    return src.Describe() + " to " + dst.Describe();
}

/// A blocking copy, and an asynchronous one at other offsets.
void CopyAndVerify(Bench& bench, Sample& dst, const Sample& src) {
    const std::size_t bytes = std::min(dst.GetSize(), src.GetSize()) - 16;
    Copy(dst.To(3), src.From(5), bytes);
    dst.NoteCopy(src, {3, 5, bytes});
    dst.Verify(DescribeEnds(dst, src));
    CopyAsync(dst.To(8), src.From(), bytes, bench.stream).Wait();
    dst.NoteCopy(src, {8, 0, bytes});
    dst.Verify(DescribeEnds(dst, src) + ", asynchronous");
}

/// Also expects a copy between the two to take `route`. `other` is the far end's backend, if that
/// is another, since a copy is counted where it runs.
void CopyByRoute(Bench& bench, Route route, Sample& dst, const Sample& src,
                 IBackend* other = nullptr) {
    const auto count = [&] {
        return GetTransferStatistics(bench.backend)[route] +
               (other != nullptr ? GetTransferStatistics(*other)[route] : 0);
    };
    const std::size_t before = count();
    Copy(dst.To(), src.From(1), src.GetSize() - 1);
    Expect(count() - before >= src.GetSize() - 1,
           DescribeEnds(dst, src) + " did not take the route '" + ToString(route) + "'");
    dst.NoteCopy(src, {0, 1, src.GetSize() - 1});
    dst.Verify(DescribeEnds(dst, src));
    CopyAndVerify(bench, dst, src);
}

void CopyBothWays(Bench& bench, Route route, Sample& far, IBackend* other = nullptr) {
    CopyByRoute(bench, route, far, Sample(bench.memory, far.GetSize()), other);
    Sample device(bench.memory, far.GetSize());
    CopyByRoute(bench, route, device, far, other);
}

/// Pageable memory, and a buffer of each type that the device has.
std::vector<Sample> MakeEachKind(Bench& bench, std::size_t size) {
    std::vector<Sample> samples;
    samples.emplace_back(size);
    for (const MemoryType type : bench.backend.GetDeviceInfo().memory_types)
        samples.emplace_back(bench.memory, size, AllocationOptions{type});
    return samples;
}

/// Calls `copy(dst, src)` with new samples for each way into, out of and within the device.
template <typename Action>
void ForEachDirection(Bench& bench, std::size_t size, Action copy) {
    const auto make = [&](std::optional<MemoryType> type) {
        return type ? Sample(bench.memory, size, {*type}) : Sample(size);
    };
    const auto run = [&](std::optional<MemoryType> to, std::optional<MemoryType> from) {
        Sample dst = make(to);
        copy(dst, make(from));
    };
    run(MemoryType::Device, std::nullopt);
    run(std::nullopt, MemoryType::Device);
    run(MemoryType::Device, MemoryType::Shared);
    run(MemoryType::Shared, MemoryType::Device);
    run(MemoryType::Device, MemoryType::Device);
}

void CheckPageable(Bench& bench) {
    Sample small(kSmall);
    CopyBothWays(bench, Route::Direct, small);
    TransferOptions options = kCheckTransferOptions;
    options.threads = 0;
    SetTransferOptions(options);
    Sample large(kLarge);
    CopyBothWays(bench, Route::Direct, large);
}

void CheckStaged(Bench& bench) {
    TransferOptions options = kCheckTransferOptions;
    options.always_stage = true;
    options.staging_limit = kMiB;  // Less than the copy, so that each slot is used again.
    SetTransferOptions(options);
    ReleaseStaging(bench.backend);
    Sample host(kLarge);
    CopyBothWays(bench, Route::Staged, host);
    bench.backend.Synchronize();
    ReleaseStaging(bench.backend);
}

void CheckPinned(Bench& bench) {
    Sample pinned(bench.memory, kLarge, {MemoryType::Shared});
    CopyBothWays(bench, Route::Direct, pinned);
}

void CheckRegistered(Bench& bench) {
    if (bench.backend.Find<IHostRegistration>() == nullptr)
        throw NotApplicable("the driver cannot pin the application's memory");
    Sample host(kLarge);
    const HostRegistration registration(bench.backend, host.To().GetPointer(), kLarge);
    CopyBothWays(bench, Route::Direct, host);
}

void CheckOnHost(Bench& bench) {
    Sample pinned(bench.memory, 2 * kLarge, {MemoryType::Shared});
    CopyByRoute(bench, Route::Host, pinned, Sample(2 * kLarge));
}

void CheckOnDevice(Bench& bench) {
    for (const std::size_t size : {kSmall, kLarge}) {
        Sample other(bench.memory, size);
        CopyBothWays(bench, Route::OnDevice, other);
    }
}

void CheckOverlapping(Bench& bench) {
    for (Sample& sample : MakeEachKind(bench, kSmall)) {
        for (const Sample::Range range :
             {Sample::Range{7, 0, kSmall - 7}, {1, 900, kSmall - 900}}) {
            Copy(sample.To(range.dst_offset), sample.From(range.src_offset), range.bytes);
            sample.NoteCopy(sample, range);
            sample.Verify("within " + sample.Describe());
        }
    }
}

void CheckEachPair(Bench& bench) {
    for (const Sample& src : MakeEachKind(bench, kSmall)) {
        for (Sample& dst : MakeEachKind(bench, kSmall)) CopyAndVerify(bench, dst, src);
    }
}

/// The CPU backend's device serves as the far end, so that one GPU is enough.
void CheckRelayed(Bench& bench) {
    const std::shared_ptr<IBackend> other = CreateBackend(BackendType::CPU);
    if (other->GetNativeContext() == bench.backend.GetNativeContext())
        throw NotApplicable("it needs a second device");
    MemoryManager memory(other.get(), GetCheckMemoryOptions());
    Sample far(memory, kLarge);
    CopyBothWays(bench, Route::Relayed, far, other.get());
}

std::shared_ptr<IBackend> OpenNextDevice(const Subject& subject) {
    const auto count = static_cast<int>(ProbeBackend(subject.type).devices.size());
    if (count < 2) throw NotApplicable("it needs a second device");
    return CreateBackend(subject.type, (subject.index + 1) % count);
}

void CheckNextDevice(Bench& bench) {
    const std::shared_ptr<IBackend> other = OpenNextDevice(bench.subject);
    MemoryManager memory(other.get(), GetCheckMemoryOptions());
    Sample far(memory, kLarge);
    CopyAndVerify(bench, far, Sample(bench.memory, kLarge));
    Sample near(bench.memory, kLarge);
    CopyAndVerify(bench, near, far);
}

void CheckPeer(Bench& bench) {
    const std::shared_ptr<IBackend> other = OpenNextDevice(bench.subject);
    const auto reaches = [](IBackend& from, IBackend& to) {
        auto* const peers = from.Find<IPeerCopy>();
        return peers != nullptr && peers->CanReach(to);
    };
    if (!reaches(bench.backend, *other) || !reaches(*other, bench.backend))
        throw NotApplicable("the driver has no peer copy with " + other->Describe());
    MemoryManager memory(other.get(), GetCheckMemoryOptions());
    Sample far(memory, kLarge);
    CopyBothWays(bench, Route::Peer, far, other.get());
}

void CopyBox(Bench& bench, Extent extent) {
    const Pitch to{extent.width + 11, (extent.width + 11) * (extent.height + 2)};
    const Pitch from{extent.width + 27, (extent.width + 27) * (extent.height + 1)};
    const std::size_t size = std::max(to.slice, from.slice) * extent.depth;
    ForEachDirection(bench, size, [&](Sample& dst, const Sample& src) {
        Copy(PitchedCopy{dst.To(2), to, src.From(5), from, extent});
        for (std::size_t z = 0; z < extent.depth; ++z) {
            for (std::size_t y = 0; y < extent.height; ++y) {
                dst.NoteCopy(src, {2 + (z * to.slice) + (y * to.row),
                                   5 + (z * from.slice) + (y * from.row), extent.width});
            }
        }
        dst.Verify(DescribeEnds(dst, src) + ", " + std::to_string(extent.width) + " x " +
                   std::to_string(extent.height) + " x " + std::to_string(extent.depth));
    });
}

void CheckPitched(Bench& bench) {
    for (const Extent extent : {Extent{37, 9, 1}, {101, 13, 5}, {2021, 300, 1}})
        CopyBox(bench, extent);
}

void CheckBatched(Bench& bench) {
    constexpr std::size_t kPieces = 64;
    ForEachDirection(bench, kPieces * kKiB, [&](Sample& dst, const Sample& src) {
        std::vector<CopyItem> items;
        for (std::size_t i = 0; i < kPieces; ++i) {
            // Every fourth piece meets the next at the destination; the others leave a gap.
            const Sample::Range range{i * kKiB, (kPieces - 1 - i) * kKiB,
                                      i % 4 == 0 ? kKiB : 7 * i};
            items.push_back({dst.To(range.dst_offset), src.From(range.src_offset), range.bytes});
            dst.NoteCopy(src, range);
        }
        CopyBatchAsync(items, bench.stream).Wait();
        dst.Verify(DescribeEnds(dst, src));
    });
}

/// Drivers fill with 1, 2 or 4 aligned bytes. Other patterns are uploaded and repeated.
void CheckFills(Bench& bench) {
    constexpr std::size_t kFilled = 3 * 16 * 2001;
    for (Sample& sample : MakeEachKind(bench, kFilled + 32)) {
        for (const std::size_t period : {1U, 2U, 3U, 4U, 16U}) {
            for (const std::size_t offset : {4U, 9U}) {
                const Bytes pattern = MakeBytes(period);
                FillAsync(sample.To(offset), kFilled, {pattern.data(), period}, bench.stream)
                    .Wait();
                for (std::size_t at = 0; at < kFilled; at += period)
                    std::memcpy(&sample.GetExpected()[offset + at], pattern.data(), period);
                sample.Verify(sample.Describe() + ", a pattern of " + std::to_string(period) +
                              " at offset " + std::to_string(offset));
            }
        }
    }
}

void CheckFiles(Bench& bench) {
    if (bench.subject.folder.empty())
        throw NotApplicable("no temporary folder could be made: set TMPDIR");
    const std::string path = bench.subject.folder + "/data";
    for (const MemoryType type : {MemoryType::Device, MemoryType::Shared}) {
        Sample src(bench.memory, kLarge, {type});
        WriteFile(path, src.From(), kLarge);
        Bytes written(kLarge + 1);
        std::ifstream file(path, std::ios::binary);
        file.read(reinterpret_cast<char*>(written.data()), kLarge + 1);
        Expect(file.gcount() == kLarge, "the file has the wrong length");
        ExpectBytes(written.data(), src.GetExpected(), src.Describe() + " to a file");

        Sample dst(bench.memory, kLarge, {type});
        ReadFile(dst.To(1), path, {9, kLarge - 12});
        dst.NoteCopy(src, {1, 9, kLarge - 12});
        dst.Verify("a file to " + dst.Describe());
    }
}

void CheckPipeline(Bench& bench) {
    const Sample input(kLarge);
    Sample output(kLarge);
    PipelineOptions options;
    options.result_bytes = 1;
    options.chunk_bytes = 256 * kKiB;
    const auto pass_on = [](const PipelineChunk& chunk) {
        CopyAsync(chunk.output, chunk.input, chunk.records, chunk.stream);
    };
    RunPipeline(bench.memory, output.To(), input.From(), kLarge, pass_on, options);
    output.NoteCopy(input, {0, 0, kLarge});
    output.Verify("the results");
}

Check MakeCopyCheck(const char* name, void (*run)(Bench&)) {
    return {"copy", name, [run](const Subject& subject) {
                Bench bench(subject);
                run(bench);
            }};
}

}  // namespace

std::vector<Check> ListCopyChecks() {
    return {MakeCopyCheck("pageable", CheckPageable),
            MakeCopyCheck("staged", CheckStaged),
            MakeCopyCheck("pinned", CheckPinned),
            MakeCopyCheck("registered", CheckRegistered),
            MakeCopyCheck("on the host", CheckOnHost),
            MakeCopyCheck("on the device", CheckOnDevice),
            MakeCopyCheck("overlapping", CheckOverlapping),
            MakeCopyCheck("each pair of types", CheckEachPair),
            MakeCopyCheck("relayed", CheckRelayed),
            MakeCopyCheck("to the next device", CheckNextDevice),
            MakeCopyCheck("peer", CheckPeer),
            MakeCopyCheck("pitched", CheckPitched),
            MakeCopyCheck("batched", CheckBatched),
            MakeCopyCheck("fills", CheckFills),
            MakeCopyCheck("files", CheckFiles),
            MakeCopyCheck("pipeline", CheckPipeline)};
}

}  // namespace drv_gpu_lib::check
