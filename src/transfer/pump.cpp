#include "src/transfer/pump.hpp"

#include <algorithm>
#include <atomic>
#include <vector>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/detail/system/spin_lock.hpp"
#include "src/core/host_allocation.hpp"
#include "src/order/moves.hpp"
#include "src/system/profiler.hpp"
#include "src/transfer/copy_team.hpp"
#include "src/transfer/staging.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// A thread that has just woken is slow, and the copy ends with its piece. That matters less in a
/// long one.
std::size_t ChoosePiece(std::size_t chunk, const PumpJob& job) noexcept {
    if (chunk < 4 * kMiB) return std::max(chunk / 32, 32 * kKiB);
    return job.bytes < 256 * kMiB ? chunk / 16 : job.largest_piece;
}

/// The run is cut into *chunks*, each one copy for the device, and those into *pieces*, each one
/// task for a thread. A chunk goes through the side that fills it and then the side that empties
/// it, and its place in the ring is then used by a later one.
class Ring {
public:
    Ring(Timeline& stream, const PumpJob& job, const std::vector<Region>& slots,
         std::size_t slot_bytes)
        : stream_(stream),
          job_(job),
          slots_(slots),
          // Small chunks start the device sooner; large ones cost it less.
          chunk_(std::min(slot_bytes, std::max(FloorPowerOfTwo(job.bytes / 8), 256 * kKiB))),
          piece_(ChoosePiece(chunk_, job)),
          chunks_((job.bytes + chunk_ - 1) / chunk_),
          per_slot_(slot_bytes / chunk_),
          places_(std::min(chunks_, slots.size() * per_slot_)),
          hosted_(places_),
          events_(places_),
          team_([this](std::size_t piece) { RunPiece(piece); }, job.bytes) {}

    void Upload() {
        std::size_t sent = 0;
        std::size_t freed = 0;
        OpenChunks(places_);
        while (sent < chunks_) {
            if (TakeHosted(sent)) {
                Enqueue(sent, /*record=*/sent + places_ < chunks_);
                ++sent;
            } else if (freed < sent && freed + places_ < chunks_ &&
                       IsMoved(freed, /*may_block=*/sent == freed + places_)) {
                OpenChunks(++freed + places_);
            } else {
                Idle();
            }
        }
    }

    void Download() {
        std::size_t asked = 0;
        std::size_t arrived = 0;
        for (std::size_t emptied = 0; emptied < chunks_;) {
            if (arrived < asked && IsMoved(arrived, /*may_block=*/asked == Cap(emptied + places_) &&
                                                        emptied == arrived)) {
                OpenChunks(++arrived);
            } else if (asked < Cap(emptied + places_)) {
                Enqueue(asked++, /*record=*/true);
            } else if (emptied < arrived && TakeHosted(emptied)) {
                ++emptied;
            } else {
                Idle();
            }
        }
    }

private:
    [[nodiscard]] std::size_t Cap(std::size_t chunk) const noexcept {
        return std::min(chunk, chunks_);
    }
    [[nodiscard]] std::size_t GetSize(std::size_t chunk) const noexcept {
        return std::min(chunk_, job_.bytes - (chunk * chunk_));
    }
    [[nodiscard]] Region GetPlace(std::size_t chunk) const noexcept {
        const std::size_t place = chunk % places_;
        return slots_[place / per_slot_] + (place % per_slot_ * chunk_);
    }

    void OpenChunks(std::size_t end) {
        team_.Open((std::min(end * chunk_, job_.bytes) + piece_ - 1) / piece_);
    }

    void RunPiece(std::size_t piece) {
        const std::size_t offset = piece * piece_;
        const std::size_t chunk = offset / chunk_;
        const std::size_t size = std::min(piece_, job_.bytes - offset);
        job_.host_side(offset, GetPlace(chunk).Address() + (offset % chunk_), size);
        hosted_[chunk % places_].bytes.fetch_add(size, std::memory_order_release);
    }

    /// Whether the host side is done with a chunk. A yes readies its counter for the next.
    [[nodiscard]] bool TakeHosted(std::size_t chunk) noexcept {
        std::atomic<std::size_t>& bytes = hosted_[chunk % places_].bytes;
        if (bytes.load(std::memory_order_acquire) != GetSize(chunk)) return false;
        bytes.store(0, std::memory_order_relaxed);
        return true;
    }

    void Enqueue(std::size_t chunk, bool record) {
        job_.device_side(chunk * chunk_, GetPlace(chunk), GetSize(chunk));
        if (record) {
            events_[chunk % places_] = stream_.Record();
        } else {
            stream_.GetQueue().Flush();
        }
        backoff_.Reset();
    }

    /// Whether the device is done with a chunk. It waits if there is nothing else to wait for.
    [[nodiscard]] bool IsMoved(std::size_t chunk, bool may_block = false) {
        const Event& event = events_[chunk % places_];
        if (!may_block) return event.IsReady();
        event.Wait();
        return true;
    }

    void Idle() {
        team_.Check();
        if (!team_.Help()) backoff_.Pause();
    }

    struct alignas(64) Counter {
        std::atomic<std::size_t> bytes{0};
    };

    Timeline& stream_;
    const PumpJob& job_;
    const std::vector<Region>& slots_;
    const std::size_t chunk_;
    const std::size_t piece_;
    const std::size_t chunks_;
    const std::size_t per_slot_;
    const std::size_t places_;
    std::vector<Counter> hosted_;
    std::vector<Event> events_;
    Backoff backoff_;
    TeamJob team_;  // last, so that its threads have stopped before the rest goes
};

}  // namespace

void PumpThrough(Timeline& stream, const PumpJob& job, const std::vector<Region>& slots,
                 std::size_t slot_bytes) {
    const bool upload = job.direction == Direction::Upload;
    const ProfilerRange staging(upload ? "staged upload" : "staged download");
    if (job.bytes >= std::min(kLeastSharedCopy, slot_bytes + 1)) {
        Ring ring(stream, job, slots, slot_bytes);
        upload ? ring.Upload() : ring.Download();
    } else if (upload) {
        job.host_side(0, slots.front().Address(), job.bytes);
        job.device_side(0, slots.front(), job.bytes);
    } else {
        job.device_side(0, slots.front(), job.bytes);
        stream.FinishHeld();
        job.host_side(0, slots.front().Address(), job.bytes);
    }
}

bool PumpPinned(const Channel& channel, const PumpJob& job) {
    Staging::Lease lease(channel, job.bytes);
    if (lease.GetRegions().empty()) return false;
    PumpThrough(*channel.stream, job, lease.GetRegions(), lease.GetSlotBytes());
    if (job.direction == Direction::Download) lease.MarkFinished();
    return true;
}

bool Pump(const Channel& channel, const PumpJob& job) {
    if (PumpPinned(channel, job)) return true;
    constexpr std::size_t kSlotBytes = 4 * kMiB;
    const Allocation memory = AllocateHostMemory(kSlotBytes, kMinAlignment);
    FinishIfThrows(channel.stream.get(), [&] {
        PumpThrough(*channel.stream, job, {{Space::Pageable, memory.block.pointer, 0}}, kSlotBytes);
        channel.stream->Finish();
    });
    return false;
}

}  // namespace drv_gpu_lib::detail
