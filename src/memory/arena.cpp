#include "DrvGPU/memory/arena.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <unordered_map>

namespace drv_gpu_lib {

/// All of its records are on the host, so it never touches memory that a kernel may have.
class Arena::State {
public:
    using StoragePtr = detail::StoragePtr;

    State(std::shared_ptr<detail::ManagerState> manager, detail::PoolFront& front, MemoryType type,
          unsigned flags)
        : manager_(std::move(manager)), front_(front), options_{type, {}, flags} {
        GetBackend().CheckRequest({0, type, flags});
        if (type == MemoryType::Device || type == MemoryType::Host ||
            (flags & MemoryFlags::Zeroed) != 0) {
            throw InvalidArgument(
                "an Arena takes Shared, SVM or Unified memory, and does not zero it");
        }
        ++front_.arenas;
    }
    State(const State&) = delete;
    State& operator=(const State&) = delete;
    ~State() { --front_.arenas; }

    [[nodiscard]] IBackend& GetBackend() const noexcept { return manager_->GetBackend(); }

    [[nodiscard]] void* Allocate(std::size_t bytes, std::size_t alignment) {
        detail::RequireRunningProcess();
        if (!IsSmall(bytes, alignment)) {
            AllocationOptions options = options_;
            options.alignment = alignment;
            const StoragePtr storage = detail::PooledStorage::MakeAlone(
                *manager_, front_, std::max<std::size_t>(bytes, 1), options);
            const std::lock_guard lock(mutex_);
            Adopt(storage);
            return storage->GetBlock().pointer;
        }
        const std::size_t size = RoundUp(bytes, alignment);
        for (StoragePtr fresh;;) {
            std::unique_lock lock(mutex_);
            if (fresh) {
                Adopt(fresh);
                const auto begin = reinterpret_cast<std::uintptr_t>(fresh->GetBlock().pointer);
                taken_[begin].resize(fresh->GetSize() / kStep);
                next_ = begin;
                end_ = next_ + fresh->GetSize();
                chunk_bytes_ = std::min(2 * fresh->GetSize(), kLargestChunk);
            }
            if (void* const pointer = TakeSmall(size)) {
                Mark(pointer, /*taken=*/true);
                return pointer;
            }
            const std::size_t chunk_bytes = chunk_bytes_;
            lock.unlock();
            fresh = AllocateChunk(chunk_bytes);
        }
    }

    void Free(void* pointer, std::size_t bytes, std::size_t alignment) noexcept {
        if (detail::IsProcessHalted()) return;
        std::unique_lock lock(mutex_);
        const bool small = IsSmall(bytes, alignment);
        if (small && Mark(pointer, /*taken=*/false)) {
            // With no host memory to note it in, the room stays unused until the arena goes.
            detail::Succeeds([&] { spare_[RoundUp(bytes, alignment) / kStep].push_back(pointer); });
            return;
        }
        const bool is_chunk = taken_.count(reinterpret_cast<std::uintptr_t>(pointer)) != 0;
        const auto freed = storages_.extract(small || is_chunk ? nullptr : pointer);
        lock.unlock();
        if (freed) return;
        detail::ReportError(
            "Arena::deallocate",
            "the pointer is not from this arena with that size, or was freed already");
    }

    /// Counts one more access, and lists what it covers.
    [[nodiscard]] std::vector<StoragePtr> Lend() {
        detail::RequireRunningProcess();
        if (options_.type == MemoryType::Shared &&
            manager_->GetDevice().GetTraits().shared_memory_is_handle &&
            !GetBackend().GetDeviceInfo().sharing.fine_grain) {
            throw Unsupported(
                GetBackend().Describe() +
                " has no fine-grain SVM, so kernels cannot follow pointers in Shared memory");
        }
        const std::lock_guard lock(mutex_);
        std::vector<StoragePtr> all;
        all.reserve(storages_.size());
        for (const auto& entry : storages_) all.push_back(entry.second);
        ++accesses_;
        return all;
    }

    void TakeBack(const std::vector<StoragePtr>& lent) noexcept {
        if (detail::IsProcessHalted()) return;
        for (const StoragePtr& storage : lent)
            detail::Attempt("~ArenaAccess", [&] { storage->EndAccess(); });
        const std::lock_guard lock(mutex_);
        --accesses_;
    }

private:
    static constexpr std::size_t kStep = 16;
    static constexpr std::size_t kLargestSmall = 8 * kKiB;
    static constexpr std::size_t kLargestChunk = 2 * kMiB;

    [[nodiscard]] static bool IsSmall(std::size_t bytes, std::size_t alignment) noexcept {
        return bytes <= kLargestSmall && alignment <= kMinAlignment;
    }

    [[nodiscard]] static std::size_t RoundUp(std::size_t bytes, std::size_t alignment) noexcept {
        return detail::AlignUp(std::max<std::size_t>(bytes, 1), std::max(alignment, kStep));
    }

    /// Of `bytes`, or as near to that as there is room for.
    [[nodiscard]] StoragePtr AllocateChunk(std::size_t bytes) const {
        for (;; bytes /= 2) {
            try {
                return detail::PooledStorage::MakeAlone(*manager_, front_, bytes, options_);
            } catch (const OutOfMemory&) {
                if (bytes <= kLargestSmall) throw;
            }
        }
    }

    /// Notes whether a small object starts at `pointer`. False if that is no change, or if none
    /// can.
    bool Mark(const void* pointer, bool taken) noexcept {
        const auto address = reinterpret_cast<std::uintptr_t>(pointer);
        const auto after = taken_.upper_bound(address);
        if (after == taken_.begin() || address % kStep != 0) return false;
        auto& [begin, steps] = *std::prev(after);
        const std::size_t step = (address - begin) / kStep;
        if (step >= steps.size() || steps[step] == taken) return false;
        steps[step] = taken;
        return true;
    }

    void RequireHostSide() const {
        if (accesses_ == 0 || coherent_) return;
        throw InvalidArgument(
            "the arena is with the device: allocate before or after the ArenaAccess");
    }

    void Adopt(const StoragePtr& storage) {
        coherent_ = storage->GetBlock().mapping == nullptr;
        RequireHostSide();
        storages_.emplace(storage->TakePointer(), storage);
    }

    [[nodiscard]] void* TakeSmall(std::size_t size) {
        RequireHostSide();
        std::vector<void*>& spare = spare_[size / kStep];
        if (!spare.empty()) {
            void* const pointer = spare.back();
            spare.pop_back();
            return pointer;
        }
        // As aligned as its size is, so that it suits every later request of that size.
        const std::uintptr_t begin =
            detail::AlignUp(next_, std::min(size & (~size + 1), kMinAlignment));
        if (begin + size > end_) return nullptr;
        next_ = begin + size;
        return reinterpret_cast<void*>(begin);
    }

    std::shared_ptr<detail::ManagerState> manager_;
    detail::PoolFront& front_;
    AllocationOptions options_;
    std::mutex mutex_;
    std::unordered_map<void*, StoragePtr> storages_;
    std::map<std::uintptr_t, std::vector<bool>> taken_;  // for each step of each chunk
    std::array<std::vector<void*>, (kLargestSmall / kStep) + 1> spare_;
    std::uintptr_t next_ = 0;
    std::uintptr_t end_ = 0;
    std::size_t chunk_bytes_ = 64 * kKiB;
    unsigned accesses_ = 0;
    bool coherent_ = true;
};

Arena::Arena(MemoryManager& memory, MemoryType type, unsigned flags)
    : state_(std::make_unique<State>(memory.state_, memory.front_, type, flags)) {}

Arena::~Arena() {
    if (detail::IsForkedChild()) static_cast<void>(state_.release());
}

IBackend& Arena::GetBackend() const noexcept {
    return state_->GetBackend();
}

void* Arena::do_allocate(std::size_t bytes, std::size_t alignment) {
    return state_->Allocate(bytes, alignment);
}

void Arena::do_deallocate(void* pointer, std::size_t bytes, std::size_t alignment) {
    state_->Free(pointer, bytes, alignment);
}

ArenaAccess::ArenaAccess(Arena& arena, StreamRef stream)
    : arena_(*arena.state_), stream_(stream.Resolve(arena.GetBackend())) {
    const std::vector<Arena::State::StoragePtr> all = arena_.Lend();
    try {
        storages_.reserve(all.size());
        for (const auto& storage : all) {
            storage->BeginAccess();
            storages_.push_back(storage);
            storage->Use(stream_);
            pointers_.push_back(storage->GetBlock().pointer);
        }
    } catch (...) {
        arena_.TakeBack(storages_);
        throw;
    }
}

IBackend& ArenaAccess::GetBackend() const noexcept {
    return arena_.GetBackend();
}

ArenaAccess::~ArenaAccess() {
    // The kernels may also have used what was allocated during the scope.
    if (!detail::IsProcessHalted())
        detail::Attempt("~ArenaAccess", [&] {
            detail::DeviceContext& device = detail::DeviceContext::Of(GetBackend());
            stream_->HasSafeHandle() ? device.FinishUnnamed(*stream_) : device.FenceDevice();
        });
    arena_.TakeBack(storages_);
}

}  // namespace drv_gpu_lib
