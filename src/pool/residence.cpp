#include "src/pool/residence.hpp"

#include <algorithm>
#include <mutex>
#include <utility>

#include "src/core/suspended_ranges.hpp"
#include "src/order/moves.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// The copy into one block runs while the next is being pinned.
constexpr std::size_t kStockBlock = 256 * kMiB;

std::size_t SumChunks(const std::vector<Chunk*>& chunks) noexcept {
    std::size_t bytes = 0;
    for (const Chunk* const chunk : chunks) bytes += chunk->allocation.size;
    return bytes;
}

}  // namespace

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

void Residence::Suspend(SuspendMode mode) {
    const std::lock_guard lock(mutex_);
    if (!NeedsSuspend(mode)) return;
    device_.Reclaim(Patience::None);
    device_.Release(kUnlimited);
    if (!stream_) stream_ = device_.GetContext().device.CreateStream({});

    device_.SetSuspended(true);
    Chunks chunks;
    try {
        chunks = device_.ListChunks();
        saved_.clear();
        if (mode != SuspendMode::Discard) Save(chunks, mode);
        Evict(chunks);
    } catch (...) {
        DropStockFrom(0);
        device_.SetSuspended(false);
        throw;
    }
    if (mode == SuspendMode::Discard) ++discards_;
    Conclude(mode == SuspendMode::OnHost ? SuspendMode::Keep : mode, chunks);
    if (mode != SuspendMode::OnHost) return;
    try {
        MapOnHost(chunks);
    } catch (...) {
        // If this fails as well, the pool stays as after Keep, and Resume has all that it needs.
        Succeeds([&] { Restore(chunks); });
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
    if (mode != SuspendMode::OnHost) {
        Restore(chunks);
        return;
    }
    Evict(chunks);
    Conclude(SuspendMode::Keep, chunks);
    try {
        Restore(chunks);
    } catch (...) {
        Succeeds([&] { MapOnHost(chunks); });  // Else the pool stays as after Keep.
        throw;
    }
}

void Residence::Save(const Chunks& chunks, SuspendMode mode) {
    const bool mappable = mode == SuspendMode::OnHost;
    if (std::exchange(mappable_, mappable) != mappable) DropStockFrom(0);
    std::size_t left = SumChunks(chunks);
    std::size_t index = 0;
    std::size_t used = 0;  // of the block at `index`
    FinishIfThrows(stream_.get(), [&] {
        for (const Chunk* const chunk : chunks) {
            const std::size_t size = chunk->allocation.size;
            if (mappable && index < stock_.size() && stock_[index].allocation.size != size) {
                DropStockFrom(index);
            }
            std::vector<Piece>& pieces = saved_[chunk->allocation.block.pointer];
            for (std::size_t done = 0; done < size;) {
                if (index == stock_.size()) AddStock(mappable ? size : std::min(left, kStockBlock));
                const std::size_t room = stock_[index].allocation.size - used;
                const std::size_t bytes = std::min(size - done, room);
                pieces.push_back({done, bytes, index, used});
                done += bytes;
                left -= bytes;
                used = bytes == room ? 0 : used + bytes;
                index += bytes == room ? 1 : 0;
            }
            CopyPieces(*chunk, /*to_host=*/true);
        }
        stream_->FinishHeld();
    });
    DropStockFrom(used == 0 ? index : index + 1);
}

void Residence::AddStock(std::size_t bytes) {
    const PoolContext& host = host_.GetContext();
    Chunk block{host.Claim(bytes),
                mappable_ ? host.GetBackend().Find<IHostPages>()->CreateHostPages(bytes)
                          : host.device.AllocateOnce({bytes, MemoryType::Shared})};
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

/// Takes the pages from behind the chunks. If it throws, it has taken none.
void Residence::Evict(const Chunks& chunks) {
    std::vector<std::shared_ptr<void>> marks;
    marks.reserve(chunks.size());
    for (const Chunk* const chunk : chunks) {
        marks.push_back(MarkSuspended(chunk->allocation.block.pointer, chunk->allocation.size));
    }
    for (std::size_t i = 0; i < chunks.size(); ++i) {
        chunks[i]->allocation.owner = std::move(marks[i]);
        chunks[i]->charge = {};
    }
}

void Residence::MapOnHost(const Chunks& chunks) {
    auto* const host = device_.GetContext().GetBackend().Find<IHostPages>();
    std::vector<Allocation> mapped;
    mapped.reserve(chunks.size());
    for (const Chunk* const chunk : chunks) {
        void* const address = chunk->allocation.block.pointer;
        mapped.push_back(
            host->MapHostPages(address, stock_[saved_.at(address).front().stock].allocation));
    }
    for (std::size_t i = 0; i < chunks.size(); ++i) chunks[i]->allocation = std::move(mapped[i]);
    Conclude(SuspendMode::OnHost, chunks);
}

/// Puts device pages behind the chunks, and fills each while the next is being mapped.
void Residence::Restore(const Chunks& chunks) {
    const PoolContext& context = device_.GetContext();
    std::vector<Chunk> fresh;
    fresh.reserve(chunks.size());
    FinishIfThrows(stream_.get(), [&] {
        for (const Chunk* const chunk : chunks) {
            void* const address = chunk->allocation.block.pointer;
            const std::size_t size = chunk->allocation.size;
            fresh.push_back(
                {context.Claim(size), context.virtual_memory->CommitPages(address, size)});
            if (GetMode() == SuspendMode::Discard) {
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
