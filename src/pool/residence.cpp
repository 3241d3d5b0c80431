#include "src/pool/residence.hpp"

#include <algorithm>
#include <mutex>
#include <utility>

#include "DrvGPU/core/sizes.hpp"
#include "src/core/suspended_ranges.hpp"
#include "src/order/moves.hpp"
#include "src/system/system.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// The copy into one block runs while the next is being pinned.
constexpr std::size_t kStockBlock = 256 * kMiB;

std::size_t SumChunks(const std::vector<Chunk*>& chunks) noexcept {
    std::size_t bytes = 0;
    for (const Chunk* const chunk : chunks) bytes += chunk->allocation.size;
    return bytes;
}

/// The same bytes in order, as ranges that are not empty and do not touch.
std::vector<Range> Unite(std::vector<Range> ranges) {
    std::sort(ranges.begin(), ranges.end(),
              [](const Range& a, const Range& b) { return a.begin < b.begin; });
    std::vector<Range> united;
    for (const Range& range : ranges) {
        if (range.size == 0) continue;
        if (united.empty() || united.back().End() < range.begin) united.push_back({range.begin, 0});
        Range& last = united.back();
        last.size = std::max(last.End(), SaturatingAdd(range.begin, range.size)) - last.begin;
    }
    return united;
}

}  // namespace

/// Takes the pages from behind chunks, which cannot fail once this is made.
class Residence::Eviction {
public:
    Eviction() = default;
    explicit Eviction(const Chunks& chunks) : chunks_(chunks) {
        marks_.reserve(chunks.size());
        for (const Chunk* const chunk : chunks) {
            const void* const address = chunk->allocation.block.pointer;
            marks_.push_back(IsMarkedSuspended(address)
                                 ? nullptr
                                 : MarkSuspended(address, chunk->allocation.size));
        }
    }

    void TakeNext() noexcept {
        if (next_ == chunks_.size()) return;
        if (marks_[next_]) chunks_[next_]->allocation.owner = std::move(marks_[next_]);
        chunks_[next_++]->charge = {};
    }
    void TakeRest() noexcept {
        while (next_ != chunks_.size()) TakeNext();
    }

private:
    Chunks chunks_;
    std::vector<std::shared_ptr<void>> marks_;
    std::size_t next_ = 0;
};

std::optional<SuspendMode> Residence::GetMode() const noexcept {
    const int mode = mode_;
    return mode == kResident ? std::nullopt : std::optional(static_cast<SuspendMode>(mode));
}

bool Residence::NeedsSuspend(SuspendMode mode) {
    if (mode > SuspendMode::OnHost) throw InvalidArgument("there is no such SuspendMode");
    if (const std::optional<SuspendMode> now = GetMode()) {
        if (now == mode) return false;
        throw InvalidArgument("the MemoryPool is suspended in another mode: call Resume first");
    }
    IBackend& backend = device_.GetContext().GetBackend();
    if (!device_.HasPages()) {
        throw Unsupported("a MemoryPool on " + backend.Describe() +
                          " cannot keep its addresses without virtual memory and pooling");
    }
    if (mode == SuspendMode::OnHost && backend.Find<IHostPages>() == nullptr) {
        throw Unsupported(backend.Describe() + " cannot put host pages at device addresses");
    }
    if (!device_.IsAllInPages()) {
        throw Unsupported(
            "the MemoryPool has a Dedicated or Shareable block, which cannot keep its address");
    }
    return true;
}

void Residence::Suspend(SuspendMode mode, const std::vector<Range>& spared) {
    const std::lock_guard lock(mutex_);
    if (!NeedsSuspend(mode)) return;
    device_.Reclaim(Patience::None);
    device_.Release(kUnlimited);
    if (!stream_) stream_ = device_.GetContext().device.CreateStream({});

    device_.SetSuspended(true);
    Chunks chunks;
    Eviction eviction;
    std::vector<Event> saved;
    try {
        chunks = device_.ListChunks();
        saved_.clear();
        FinishIfThrows(stream_.get(), [&] {
            if (mode == SuspendMode::Discard) {
                SaveOnly(chunks, spared);
            } else {
                saved = StartSaving(chunks, mode);
            }
            if (mode == SuspendMode::Keep) stream_->FinishHeld();
            eviction = Eviction(chunks);
        });
    } catch (...) {
        DropStockFrom(0);
        device_.SetSuspended(false);
        throw;
    }
    if (mode != SuspendMode::OnHost) {
        eviction.TakeRest();
        spares_ = mode == SuspendMode::Discard && !saved_.empty();
        if (mode == SuspendMode::Discard) ++discards_;
        Conclude(mode, chunks);
        if (!spares_) return;
        try {
            MapOnHost(chunks, eviction, {});
        } catch (const std::exception& error) {
            if (Succeeds([&] { Restore(chunks, eviction); })) throw;
            throw DeviceError(std::string("the spared memory is unusable until Resume: ") +
                              error.what());
        }
        return;
    }
    try {
        FinishIfThrows(stream_.get(), [&] { MapOnHost(chunks, eviction, saved); });
    } catch (...) {
        eviction.TakeRest();
        Conclude(SuspendMode::Keep, chunks);
        // If this fails as well, the pool stays as after Keep, and Resume has all that it needs.
        Succeeds([&] { Restore(chunks, eviction); });
        throw;
    }
}

void Residence::Resume() {
    const std::lock_guard lock(mutex_);
    const std::optional<SuspendMode> mode = GetMode();
    if (!mode) return;
    device_.Reclaim(Patience::None);
    device_.Release(kUnlimited);  // what was freed meanwhile
    const Chunks chunks = device_.ListChunks();
    suspended_bytes_ = SumChunks(chunks);
    RequireRoom(device_.GetContext(), suspended_bytes_);
    Eviction eviction = IsReachable() ? Eviction(chunks) : Eviction();
    try {
        Restore(chunks, eviction);
    } catch (...) {
        if (!IsReachable()) throw;
        eviction.TakeRest();
        if (mode == SuspendMode::OnHost) Conclude(SuspendMode::Keep, chunks);
        Succeeds([&] { MapOnHost(chunks, eviction, {}); });  // Else the pool stays as after Keep.
        throw;
    }
}

/// Gives an event for the copies of each chunk.
std::vector<Event> Residence::StartSaving(const Chunks& chunks, SuspendMode mode) {
    const bool mappable = mode == SuspendMode::OnHost;
    if (std::exchange(mappable_, mappable) != mappable) DropStockFrom(0);
    std::size_t left = SumChunks(chunks);
    std::size_t index = 0;
    std::size_t used = 0;  // of the block at `index`
    std::vector<Event> saved;
    for (const Chunk* const chunk : chunks) {
        const std::size_t size = chunk->allocation.size;
        if (mappable && index < stock_.size() && stock_[index].allocation.size != size) {
            DropStockFrom(index);
        }
        std::vector<Piece>& pieces = saved_[chunk->allocation.block.pointer];
        for (std::size_t done = 0; done < size;) {
            if (index == stock_.size())
                AddStock(mappable ? size : std::min(left, kStockBlock), left);
            const std::size_t room = stock_[index].allocation.size - used;
            const std::size_t bytes = std::min(size - done, room);
            pieces.push_back({done, bytes, index, used});
            done += bytes;
            left -= bytes;
            used = bytes == room ? 0 : used + bytes;
            index += bytes == room ? 1 : 0;
        }
        CopyPieces(*chunk, /*to_host=*/true);
        saved.push_back(stream_->Record());
    }
    DropStockFrom(used == 0 ? index : index + 1);
    return saved;
}

/// Saves the chunks that have some of the `spared` bytes, with zeros for their other bytes.
void Residence::SaveOnly(const Chunks& chunks, std::vector<Range> spared) {
    spared = Unite(std::move(spared));
    Chunks held;
    std::vector<std::pair<const Chunk*, Range>> gaps;
    for (Chunk* const chunk : chunks) {
        const auto begin = reinterpret_cast<std::uintptr_t>(chunk->allocation.block.pointer);
        const std::uintptr_t end = begin + chunk->allocation.size;
        auto next = std::partition_point(spared.begin(), spared.end(),
                                         [&](const Range& range) { return range.End() <= begin; });
        if (next == spared.end() || next->begin >= end) continue;
        held.push_back(chunk);
        for (std::uintptr_t at = begin; at < end; ++next) {
            const std::uintptr_t stop = next == spared.end() ? end : std::min(next->begin, end);
            if (stop > at) gaps.push_back({chunk, {at - begin, stop - at}});
            if (stop == end) break;
            at = next->End();
        }
    }
    if (held.empty()) return;
    static_cast<void>(NeedsSuspend(SuspendMode::OnHost));
    static_cast<void>(StartSaving(held, SuspendMode::OnHost));
    for (const auto& [chunk, gap] : gaps) {
        const Chunk& copy = stock_[saved_.at(chunk->allocation.block.pointer).front().stock];
        stream_->GetQueue().Fill({Space::Device, copy.allocation.block.pointer, gap.begin},
                                 gap.size, 0, 1);
    }
    stream_->FinishHeld();
}

void Residence::AddStock(std::size_t bytes, std::size_t still_needed) {
    // The kernel would make room by killing a process.
    const std::size_t free = GetFreeHostMemory().value_or(kUnlimited);
    if (still_needed > free - (free / 16)) {
        throw OutOfMemory("the host has only " + FormatBytes(free) + " free");
    }
    const PoolContext& host = host_.GetContext();
    Chunk block{host.budget.Count(bytes, host.reserved),
                mappable_
                    ? host.GetBackend().Find<IHostPages>()->CreateHostPages(bytes)
                    : host.device.AllocateOnce({bytes, MemoryType::Shared, MemoryFlags::Default,
                                                kMinAlignment, /*pinned_in_children=*/false})};
    block.charge.Confirm();
    stock_.push_back(std::move(block));
    stock_bytes_ += bytes;
}

void Residence::DropStockFrom(std::size_t index) noexcept {
    for (; stock_.size() > index; stock_.pop_back()) stock_bytes_ -= stock_.back().allocation.size;
}

void Residence::CopyPieces(const Chunk& chunk, bool to_host) {
    for (const Piece& piece : saved_.at(chunk.allocation.block.pointer)) {
        const Region device{Space::Device, chunk.allocation.block.pointer, piece.offset};
        const Region host{mappable_ ? Space::Device : Space::Pinned,
                          stock_[piece.stock].allocation.block.pointer, piece.stock_offset};
        stream_->GetQueue().Copy(to_host ? host : device, to_host ? device : host, piece.bytes);
    }
}

/// Puts the host pages behind each chunk as soon as it is `saved`, while the next is being copied.
void Residence::MapOnHost(const Chunks& chunks, Eviction& eviction,
                          const std::vector<Event>& saved) {
    auto* const host = device_.GetContext().GetBackend().Find<IHostPages>();
    std::vector<std::pair<Chunk*, Allocation>> mapped;
    mapped.reserve(chunks.size());
    for (Chunk* const chunk : chunks) {
        if (!saved.empty()) saved[mapped.size()].Wait();
        eviction.TakeNext();
        void* const address = chunk->allocation.block.pointer;
        const auto pieces = saved_.find(address);
        if (pieces == saved_.end()) continue;
        mapped.emplace_back(
            chunk, host->MapHostPages(address, stock_[pieces->second.front().stock].allocation));
    }
    for (auto& [chunk, pages] : mapped) chunk->allocation = std::move(pages);
    Conclude(spares_ ? SuspendMode::Discard : SuspendMode::OnHost, chunks);
}

/// Puts device pages behind the chunks, and fills each while the next is being mapped.
void Residence::Restore(const Chunks& chunks, Eviction& eviction) {
    const PoolContext& context = device_.GetContext();
    std::vector<Chunk> fresh;
    fresh.reserve(chunks.size());
    FinishIfThrows(stream_.get(), [&] {
        for (const Chunk* const chunk : chunks) {
            void* const address = chunk->allocation.block.pointer;
            const std::size_t size = chunk->allocation.size;
            eviction.TakeNext();
            fresh.push_back(
                {context.Claim(size), context.virtual_memory->CommitPages(address, size)});
            if (saved_.count(address) == 0) {
                stream_->GetQueue().Fill({Space::Device, address, 0}, size, 0, 4);
            } else {
                CopyPieces(*chunk, /*to_host=*/false);
            }
        }
        stream_->FinishHeld();
    });
    for (std::size_t i = 0; i < chunks.size(); ++i) {
        fresh[i].charge.Confirm();
        fresh[i].growth = chunks[i]->growth;
        fresh[i].zone = chunks[i]->zone;
        *chunks[i] = std::move(fresh[i]);
    }
    Conclude(std::nullopt, {});
}

void Residence::Conclude(std::optional<SuspendMode> mode, const Chunks& chunks) noexcept {
    suspended_bytes_ = SumChunks(chunks);
    mode_ = mode ? static_cast<int>(*mode) : kResident;
    if (!mode) spares_ = false;
    device_.SetSuspended(mode.has_value());
}

std::size_t Residence::ReleaseDevice(std::size_t wanted) {
    const std::shared_lock lock(mutex_, std::try_to_lock);
    return lock && !device_.IsSuspended() ? device_.Release(wanted) : 0;
}

std::size_t Residence::ReleaseSpare() {
    if (GetSpareBytes() == 0) return 0;
    const std::unique_lock lock(mutex_, std::try_to_lock);
    const std::size_t bytes = lock ? GetSpareBytes() : 0;
    if (bytes != 0) DropStockFrom(0);
    return bytes;
}

void Residence::Dissolve() {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || !device_.IsSuspended()) return;
    device_.Reclaim(Patience::None);
    device_.Release(kUnlimited);
    const Chunks chunks = device_.ListChunks();
    Conclude(chunks.empty() ? std::nullopt : GetMode(), chunks);
}

}  // namespace drv_gpu_lib::detail
