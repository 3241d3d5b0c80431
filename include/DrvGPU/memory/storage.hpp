#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/core/deferred.hpp"
#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/i_backend.hpp"
#include "DrvGPU/core/process.hpp"
#include "DrvGPU/core/timeline.hpp"

namespace drv_gpu_lib::detail {

/// The memory behind one of the library's buffers: which side has it, and the streams it was used
/// on. Subclasses know where it came from, and give it back there.
class Storage : public std::enable_shared_from_this<Storage> {
public:
    using TimelinePtr = std::shared_ptr<Timeline>;
    /// Gives memory back after some fences. It does not throw.
    using LateRelease = std::function<void(FenceSet)>;

    Storage(std::shared_ptr<IBackend> backend, TimelinePtr home) noexcept
        : backend_(std::move(backend)), home_(std::move(home)) {}
    Storage(const Storage&) = delete;
    Storage& operator=(const Storage&) = delete;
    virtual ~Storage() = default;

    /// Called once, before the storage is shared. Being apart from the constructor, it lets the
    /// object be allocated before the memory that it would have to give back on failure.
    void Assign(const Block& block, std::size_t size, MemoryType type, unsigned flags) noexcept {
        block_ = block;
        size_ = size;
        type_ = type;
        flags_ = flags;
        mapped_ = block.mapping != nullptr ? block.mapping->IsMapped() : type != MemoryType::Device;
    }

    [[nodiscard]] IBackend& GetBackend() const noexcept { return *backend_; }
    [[nodiscard]] const Block& GetBlock() const noexcept { return block_; }
    [[nodiscard]] std::size_t GetSize() const noexcept { return size_; }
    [[nodiscard]] MemoryType GetType() const noexcept { return type_; }
    [[nodiscard]] unsigned GetFlags() const noexcept { return flags_; }
    [[nodiscard]] bool IsMapped() const noexcept { return mapped_.load(); }

    /// Whether it is a bare cl_mem, which the driver keeps for as long as queued work needs it.
    [[nodiscard]] bool IsOpaque() const noexcept {
        return block_.handle != nullptr && block_.handle == block_.pointer;
    }

    /// How a copy reaches the memory on the side that has it now, so copies need no hand-over.
    [[nodiscard]] Region GetRegion() const noexcept {
        const bool handed_over = block_.mapping != nullptr && !IsMapped();
        switch (type_) {
            case MemoryType::Device:
                return {Space::Device, block_.pointer, 0};
            case MemoryType::Host:
                return {Space::Pageable, block_.pointer, 0};
            case MemoryType::Shared:
                return handed_over ? Region{Space::Device, block_.handle, 0}
                                   : Region{Space::Pinned, block_.pointer, 0};
            default:
                if ((flags_ & MemoryFlags::System) != 0)
                    return {Space::Pageable, block_.pointer, 0};
                return {block_.mapping == nullptr || handed_over ? Space::Managed : Space::Pageable,
                        block_.pointer, 0};
        }
    }

    /// The buffer's own stream; the default one, once that has gone.
    [[nodiscard]] TimelinePtr GetHome() {
        RequireRunningProcess();
        std::unique_lock lock(mutex_);
        TimelinePtr home = home_;
        if (!home->IsClosed()) return home;
        lock.unlock();
        const TimelinePtr& heir = BackendStreams::Default(*backend_);
        Order(home, *heir);
        lock.lock();
        if (home_ == home) {
            others_.push_back(home);
            home_ = heir;
        }
        return home_;
    }

    /// Makes `stream` wait for the buffer's own, and adds it to those that the buffer is used on.
    void Use(const TimelinePtr& stream) {
        const TimelinePtr home = GetHome();
        if (stream->IsCapturing()) KeepForGraph(*stream);
        if (stream == home) return;
        Order(home, *stream);
        std::vector<TimelinePtr> finished;
        const std::lock_guard lock(mutex_);
        if (std::find(others_.begin(), others_.end(), stream) != others_.end()) return;
        if (others_.size() == others_.capacity()) DropFinished(finished);
        others_.push_back(stream);
    }

    /// As Use, and `stream` also waits for the buffer's other streams.
    void UseAfterAll(const TimelinePtr& stream) {
        for (const TimelinePtr& other : CopyOthers()) Order(other, *stream);
        Use(stream);
    }

    /// Waits for the buffer's other streams, and returns its own for a blocking operation.
    [[nodiscard]] TimelinePtr Join() {
        TimelinePtr home = GetHome();
        for (const TimelinePtr& other : CopyOthers()) other->Finish();
        return home;
    }

    void Wait() { Join()->Finish(); }

    [[nodiscard]] bool IsReady() {
        bool ready = GetHome()->IsIdle();
        for (const TimelinePtr& other : CopyOthers()) ready = other->IsIdle() && ready;
        return ready;
    }

    void Map() {
        PrepareMap();
        const std::lock_guard lock(mapping_mutex_);
        SetMapped(true);
    }

    void Unmap() {
        PrepareUnmap();
        const std::lock_guard lock(mapping_mutex_);
        SetMapped(false);
    }

    /// These two bracket a scope in which kernels have the memory, and the next two one in which
    /// the host has it. Scopes may overlap in any way. When the last of a kind ends, the memory
    /// goes to those of the other kind, or else back to the side that had it before any.
    void BeginAccess() {
        static_cast<void>(GetHome());  // If that has gone, its heir must wait for it.
        PrepareUnmap();
        BeginScope(accesses_, /*mapped=*/false);
    }

    void EndAccess() {
        RequireRunningProcess();
        std::exception_ptr failure;
        try {
            if (IsWantedByHost()) WaitOutsideCaptures();
        } catch (...) {
            failure = std::current_exception();
        }
        const std::lock_guard lock(mapping_mutex_);
        const bool last = --accesses_ == 0;
        owed_to_host_ = last && IsWantedByHost();
        if (failure) std::rethrow_exception(failure);
        if (owed_to_host_) SetMapped(true);
    }

    void BeginMapping() {
        PrepareMap();
        BeginScope(mappings_, /*mapped=*/true);
    }

    void EndMapping() {
        if (IsProcessHalted()) return;
        if (mappings_ == 1 && IsWantedByDevice()) Attempt("~Mapping", [&] { PrepareUnmap(); });
        const std::lock_guard lock(mapping_mutex_);
        if (--mappings_ == 0 && IsWantedByDevice()) SetMapped(false);
    }

    /// An asynchronous copy is using the host address, which dies with the mapping.
    void MarkHostSideBusy() noexcept { host_side_busy_ = true; }
    /// Someone may retain the cl_mem, or have work on it in a queue that we do not know.
    /// Such a queue cannot be made to wait for the block's past, so the host does.
    void MarkEscaped() noexcept {
        escaped_ = true;
        if (!IsProcessHalted()) Attempt("GetCLMem", [&] { static_cast<void>(birth_.Wait()); });
    }
    /// Called before the storage is shared: work enqueued on its own stream may still be using it.
    void MarkBornBusy() noexcept {
        if (block_.handle != nullptr) birth_ = Fence::After(home_);
    }
    void MarkAdvised() noexcept { advised_ = true; }

protected:
    [[nodiscard]] bool HasEscaped() const noexcept { return escaped_.load(); }

    /// For a graph that outlives the storage. By then the application may have destroyed its
    /// streams, so the result must keep nothing alive that would use them.
    [[nodiscard]] virtual LateRelease MakeLateRelease() = 0;

    /// For destructors: undoes any advice, and gives the fences that the release must follow. If
    /// those cannot be listed it waits instead. With no result, the release is left to graphs.
    [[nodiscard]] std::optional<FenceSet> Retire() noexcept {
        FenceSet fences;
        if (advised_) {
            Attempt("resetting advice", [&] {
                backend_->Find<IMigration>()->Advise(block_.pointer, size_, Advice::Reset,
                                                     Location::Device);
            });
        }
        const auto add = [&](const TimelinePtr& stream) {
            const Fence fence = Fence::After(stream);
            if (!Succeeds([&] { fences.Add(fence); })) {
                Succeeds([&] { static_cast<void>(fence.Wait()); });
            }
        };
        add(home_);
        if (home_->IsClosed()) add(BackendStreams::Default(*backend_));
        std::for_each(others_.begin(), others_.end(), add);
        if (!remains_) return fences;
        std::exchange(remains_, nullptr)->fences = std::move(fences);
        return std::nullopt;
    }

private:
    /// What the storage and its graphs share. The last of them releases the memory.
    struct Remains {
        explicit Remains(LateRelease late) noexcept : release(std::move(late)) {}
        Remains(const Remains&) = delete;
        Remains& operator=(const Remains&) = delete;
        ~Remains() {
            if (!IsProcessHalted()) Succeeds([&] { release(std::move(fences)); });
        }

        LateRelease release;
        FenceSet fences;
    };

    void PrepareMap() {
        if (type_ == MemoryType::Device) {
            throw InvalidArgument("Device memory cannot be mapped: copy it, or use Shared memory");
        }
        Wait();
    }

    /// What a capturing stream was given has not run, and is no reason to keep the host out.
    void WaitOutsideCaptures() {
        const auto finish = [](const TimelinePtr& stream) {
            if (stream->IsClosed() || !stream->GetQueue().IsCapturing()) stream->Finish();
        };
        const TimelinePtr home = GetHome();
        for (const TimelinePtr& other : CopyOthers()) finish(other);
        finish(home);
    }

    void PrepareUnmap() {
        RequireRunningProcess();
        if (block_.mapping != nullptr && host_side_busy_) Wait();
        host_side_busy_ = false;
    }

    void BeginScope(std::atomic<unsigned>& count, bool mapped) {
        const std::lock_guard lock(mapping_mutex_);
        if (accesses_ == 0 && mappings_ == 0) mapped_before_scopes_ = IsMapped() || owed_to_host_;
        SetMapped(mapped);
        ++count;
    }

    [[nodiscard]] bool IsWantedByHost() const noexcept {
        return mappings_ != 0 || mapped_before_scopes_;
    }
    [[nodiscard]] bool IsWantedByDevice() const noexcept {
        return accesses_ != 0 || !mapped_before_scopes_;
    }

    void SetMapped(bool mapped) {
        if (block_.mapping != nullptr) mapped ? block_.mapping->Map() : block_.mapping->Unmap();
        mapped_ = mapped;
        owed_to_host_ = false;
    }

    static void Order(const TimelinePtr& earlier, Timeline& later) {
        // Between two capturing streams, the order is the graph's business.
        if (Fence::After(earlier).Precede(later) || later.GetQueue().IsCapturing()) return;
        throw InvalidArgument(
            "the buffer's own stream is in a graph capture, so another stream cannot wait for it");
    }

    [[nodiscard]] std::vector<TimelinePtr> CopyOthers() {
        const std::lock_guard lock(mutex_);
        return others_;
    }

    void DropFinished(std::vector<TimelinePtr>& finished) {
        for (auto other = others_.begin(); other != others_.end();) {
            if ((*other)->IsClosed() && (*other)->Poll((*other)->Now())) {
                finished.push_back(*other);
                other = others_.erase(other);
            } else {
                ++other;
            }
        }
    }

    void KeepForGraph(Timeline& stream) {
        auto* const graphs = backend_->Find<IGraphCapture>();
        ReleaseFinished();
        std::unique_lock lock(mutex_);
        if (!remains_) remains_ = std::make_shared<Remains>(MakeLateRelease());
        lock.unlock();
        // A driver that cannot say when a graph has gone leaves only one safe answer: never.
        ReleaseWhenSet(graphs != nullptr ? graphs->WatchGraph(stream.GetQueue())
                                         : std::make_shared<const std::atomic<bool>>(false),
                       remains_);
    }

    std::shared_ptr<IBackend> backend_;
    Block block_;
    std::size_t size_ = 0;
    MemoryType type_ = MemoryType::Device;
    unsigned flags_ = 0;
    std::atomic<bool> mapped_{false};
    std::atomic<bool> host_side_busy_{false};
    std::atomic<bool> escaped_{false};
    std::atomic<bool> advised_{false};
    // The next four change only under `mapping_mutex_`.
    std::atomic<bool> mapped_before_scopes_{false};
    std::atomic<unsigned> accesses_{0};
    std::atomic<unsigned> mappings_{0};
    bool owed_to_host_ = false;  // The end of an access failed to give the memory back.
    std::mutex mapping_mutex_;
    std::mutex mutex_;
    Fence birth_;
    TimelinePtr home_;
    std::vector<TimelinePtr> others_;
    std::shared_ptr<Remains> remains_;  // null until a graph takes the memory
};

}  // namespace drv_gpu_lib::detail
