// A file of model weights, in the page cache, goes to the device.

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <random>

#include "benchmarks/copy_rig.hpp"
#include "tools/workloads/timing.hpp"

namespace drv_gpu_lib::benchmarks {
namespace {

constexpr std::size_t kTensors = 288;

struct RemoveFile {
    void operator()(const std::string* path) const noexcept { unlink(path->c_str()); }
};

Result TimeWeights(CopyRig& rig) {
    const tools::HostArena arena = rig.GetPageable();
    const std::string path =
        std::filesystem::temp_directory_path() / ("drvgpu-weights-" + std::to_string(getpid()));
    const std::unique_ptr<const std::string, RemoveFile> remover(&path);
    tools::WritePattern(arena.data, arena.size, 17);
    WriteFile(path, arena.data, arena.size);

    // The tensors are of unequal sizes, and fill the file.
    std::mt19937_64 random(1);
    std::vector<std::size_t> cuts = {0, arena.size};
    while (cuts.size() <= kTensors) cuts.push_back(random() % (arena.size / 2) * 2);
    std::sort(cuts.begin(), cuts.end());
    MemoryManager memory(&rig.GetBackend());
    const auto whole = memory.AllocateBuffer(arena.size);
    std::vector<std::shared_ptr<IMemoryBuffer>> tensors;
    std::vector<FileItem> items;
    for (std::size_t i = 0; i < kTensors; ++i) {
        const FileRange range{cuts[i], cuts[i + 1] - cuts[i]};
        items.push_back({*tensors.emplace_back(memory.AllocateBuffer(range.bytes)), range});
    }
    const auto read_each = [&] {
        for (const FileItem& item : items) ReadFile(item.dst, path, item.range);
    };
    const std::vector<double> seconds = tools::TimeInTurns(
        kDuration,
        {[&] { ReadFileBatch(items, path); }, [&] { ReadFile(*whole, path); }, read_each});

    for (const auto& tensor : tensors) Fill(*tensor, tensor->GetSize(), std::uint8_t{0});
    ReadFileBatch(items, path);
    for (const bool batched : {true, false}) {
        Fill(arena.data, arena.size, std::uint8_t{0});
        for (std::size_t i = 0; i < kTensors; ++i) {
            Copy(arena.data + cuts[i], batched ? Source(*tensors[i]) : Source(*whole, cuts[i]),
                 tensors[i]->GetSize());
        }
        tools::CheckPattern(arena.data, arena.size, 17);
    }
    Result result{seconds[0]};
    result.AddPeer("whole-file", {seconds[1]});
    result.AddPeer("call-for-each", {seconds[2]});
    return result;
}

}  // namespace

void RegisterFiles(const std::shared_ptr<CopyRig>& rig) {
    Register(rig->Share(), "file/288-ranges/DrvGPU", [=] { return TimeWeights(*rig); });
}

}  // namespace drv_gpu_lib::benchmarks
