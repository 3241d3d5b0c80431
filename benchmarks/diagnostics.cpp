// What a tag and a trace add to a pair of 1 MiB.

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <system_error>

#include "benchmarks/contenders.hpp"
#include "benchmarks/harness.hpp"
#include "tools/workloads/allocation_workloads.hpp"

namespace drv_gpu_lib::benchmarks {
namespace {

/// A new folder, which is removed with what it holds.
class ScratchFolder {
public:
    ScratchFolder() : path_(std::filesystem::temp_directory_path() / "drvgpu-benchmark-XXXXXX") {
        if (mkdtemp(path_.data()) == nullptr) {
            throw std::system_error(errno, std::generic_category(), "cannot make " + path_);
        }
    }
    ScratchFolder(const ScratchFolder&) = delete;
    ScratchFolder& operator=(const ScratchFolder&) = delete;
    ~ScratchFolder() {
        detail::Attempt("removing a trace", [&] { std::filesystem::remove_all(path_); });
    }

    [[nodiscard]] const std::string& GetPath() const noexcept { return path_; }

private:
    std::string path_;
};

Result TimeOurPairs(IBackend& backend, const tools::ThreadedPairs& pairs) {
    tools::PoolAllocator pool(backend);
    return {tools::TimeThreadedPairs<tools::Allocator>(pool, backend, pairs, kDuration)};
}

Result TimePairsBesideTaggedBlock(IBackend& backend, unsigned threads) {
    tools::PoolAllocator pool(backend);
    const auto tagged = [&] {
        const ScopedTag tag("weights");
        return pool.GetManager().AllocateBuffer(kMiB);
    }();
    return {tools::TimeThreadedPairs<tools::Allocator>(pool, backend, {threads}, kDuration)};
}

Result TimeTracedPairs(IBackend& backend, unsigned threads) {
    const ScratchFolder folder;
    const std::string path = folder.GetPath() + "/pairs.csv";
    MemoryOptions options;
    options.trace_path = path;
    Result result;
    {
        tools::PoolAllocator pool(backend, options);
        // A trace can grow by a gigabyte a second, so this run is shorter than the others.
        result.seconds =
            tools::TimeThreadedPairs<tools::Allocator>(pool, backend, {threads}, kDuration / 2);
    }
    if (std::filesystem::file_size(path) < kKiB) throw DeviceError("the trace was not written");
    return result;
}

}  // namespace

void RegisterDiagnostics(const std::shared_ptr<IBackend>& backend, const Contenders& contenders) {
    for (const unsigned threads : {1U, 8U}) {
        const std::string name = "tag/" + std::to_string(threads) + "/DrvGPU";
        Register(backend, name, [=] { return TimeOurPairs(*backend, {threads}); });
        Register(backend, name + "-tag-open",
                 [=] { return TimeOurPairs(*backend, {threads, kMiB, "activations"}); });
        Register(backend, name + "-tagged-block-live",
                 [=] { return TimePairsBesideTaggedBlock(*backend, threads); });
    }
    for (const unsigned threads : {1U, 8U}) {
        const std::string name = "trace/" + std::to_string(threads) + "/";
        Register(backend, name + "DrvGPU", [=] { return TimeTracedPairs(*backend, threads); });
        for (const auto& peer : contenders.on_streams) {
            if (peer.role != Role::DriverPool) continue;
            Register(backend, name + peer.name, [=] {
                return Result{
                    tools::TimeThreadedPairs(*peer.make(), peer.streams, {threads}, kDuration)};
            });
        }
    }
}

}  // namespace drv_gpu_lib::benchmarks
