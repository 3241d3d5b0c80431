#include "src/memory/block_checker.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "DrvGPU/core/abilities.hpp"
#include "src/core/pool_gate.hpp"
#include "src/core/protected_ranges.hpp"
#include "src/order/moves.hpp"

namespace drv_gpu_lib::detail {
namespace {

// A page: the most that an OpenCL sub-buffer's origin, or a managed block, must be aligned to.
constexpr std::size_t kGuardBytes = 4 * kKiB;
constexpr std::size_t kQuarantineBytes = 64 * kMiB;
constexpr std::uint8_t kGuard = 0xA5;
constexpr std::uint8_t kFresh = 0xCD;
constexpr std::uint8_t kFreed = 0xDD;

/// Keeps a block from changing sides while the checker is looking at it.
class LockedMapping final : public IMapping {
public:
    LockedMapping(IMapping& mapping, std::mutex& mutex) noexcept
        : mapping_(mapping), mutex_(mutex) {}

    void Map() override {
        const std::lock_guard lock(mutex_);
        mapping_.Map();
    }
    void Unmap() override {
        const std::lock_guard lock(mutex_);
        mapping_.Unmap();
    }
    [[nodiscard]] bool IsMapped() const noexcept override { return mapping_.IsMapped(); }

private:
    IMapping& mapping_;
    std::mutex& mutex_;
};

}  // namespace

std::size_t BlockChecker::Entry::GetPaddedSize() const noexcept {
    return guard + facts.size + kGuardBytes;
}

LockedCounter& BlockChecker::Entry::GetCounter() const noexcept {
    return (*group)[facts.type].GetOwnBlocks().GetCounter();
}

bool BlockChecker::Entry::CanBeExamined() const noexcept {
    return facts.type != MemoryType::Device ||
           (!group->IsSuspended() && discards == group->GetResidence().GetDiscardCount());
}

BlockChecker::BlockChecker(DeviceContext& device, PoolSet& pools)
    : device_(device),
      backend_(device.GetBackend()),
      pools_(pools),
      stream_(device.CreateStream({})) {}

PoolRequest BlockChecker::Pad(PoolRequest request) noexcept {
    // Whoever opens a dedicated block by IPC gets the start of its allocation.
    const bool dedicated = (request.flags & MemoryFlags::Dedicated) != 0;
    request.size += (dedicated ? 0 : std::max(kGuardBytes, request.alignment)) + kGuardBytes;
    request.owner = BlockState::Buffer;
    request.tag = nullptr;
    return request;
}

Block BlockChecker::Adopt(PoolGroup& group, const Block& outer, const PoolRequest& padded,
                          BlockFacts facts, const TimelinePtr& stream, const TimelinePtr& owner) {
    const std::size_t size = facts.size;
    Entry entry;
    entry.facts = std::move(facts);
    entry.group = &group;
    entry.discards = group.GetResidence().GetDiscardCount();
    entry.outer = outer;
    entry.guard = padded.size - size - kGuardBytes;
    if (outer.mapping != nullptr)
        entry.mapping = std::make_unique<LockedMapping>(*outer.mapping, mutex_);
    Block inner{static_cast<std::byte*>(outer.pointer) + entry.guard, nullptr, entry.mapping.get()};
    if (outer.handle != nullptr) {
        entry.view = backend_.Find<IHandleImport>()->CreateView(outer.handle, entry.guard, size);
        ProtectFromRawFree(entry.view, MemoryType::Device);
        inner.handle = entry.view.block.handle;
        if (outer.handle == outer.pointer) inner.pointer = inner.handle;
    }
    entry.facts.pointer = inner.pointer;
    Paint(entry, *stream, 0, entry.guard, kGuard);
    Paint(entry, *stream, entry.guard, size, kFresh);
    Paint(entry, *stream, entry.guard + size, kGuardBytes, kGuard);
    entry.prepared = Fence::After(stream);
    entry.owner = owner;
    // The block may be used on a stream that we cannot order after the painting.
    if (outer.handle != nullptr || owner->IsWholeDevice()) static_cast<void>(entry.prepared.Wait());

    LockedCounter& counter = entry.GetCounter();
    BlockCounter::Due due = 0;
    {
        const std::string& tag = entry.facts.tag;
        const std::lock_guard lock(mutex_);
        const std::lock_guard counter_lock(counter.lock);
        const bool labelled = counter.blocks.Prepare(tag.empty() ? nullptr : &tag);
        Entry& added = entries_.emplace(inner.pointer, std::move(entry)).first->second;
        added.label = counter.blocks.Add(size, labelled, owner->GetSerial(), due);
    }
    counter.blocks.Publish(due);
    return inner;
}

FreeResult BlockChecker::Free(const void* pointer, const FreeOrder& order) {
    std::unique_lock lock(mutex_);
    const auto known = entries_.find(pointer);
    if (known == entries_.end()) return FreeResult::Unknown;
    Entry& entry = known->second;
    if (entry.freed) throw InvalidArgument("double free of " + entry.facts.Describe());
    if (entry.facts.owner != order.owner) return FreeResult::OwnedByBuffer;
    FenceSet fences;
    const bool noted = Succeeds([&] {
        fences.Add(entry.prepared);
        fences.Add(order.fences);
    });
    if (!noted) {
        const Fence prepared = entry.prepared;
        lock.unlock();
        if (!prepared.Wait()) throw std::bad_alloc();
        return Free(pointer, WaitOut(order, device_));
    }
    entry.freed = true;
    LockedCounter& counter = entry.GetCounter();
    BlockCounter::Due due = 0;
    {
        const std::lock_guard counter_lock(counter.lock);
        counter.blocks.Subtract(entry.facts.size, entry.label, order.named_stream, due);
    }
    lock.unlock();
    counter.blocks.Publish(due);

    bool finished = false;
    Attempt("checking a freed block", [&] { finished = device_.Await(fences); });
    Faults faults;
    lock.lock();
    // During a graph capture, or after a device fault, the block goes back unexamined.
    bool recycle = !order.handle_escaped || entry.outer.handle == nullptr;
    if (!recycle && entry.outer.mapping == nullptr && device_.GetTraits().SeesEveryUse()) {
        Succeeds([&] {  // If the driver cannot say, the handle counts as held.
            recycle =
                !device_.GetBackend().Find<IHandleImport>()->IsReferenced(entry.view.block.handle);
        });
    }
    PoolPass pass;
    const bool held = finished && pass.TryEnter(entry.outer.pointer) && entry.CanBeExamined() &&
                      Succeeds([&] {
                          Examine(entry, faults);
                          // Whoever has retained the cl_mem may go on using it.
                          if (!recycle) return;
                          Paint(entry, *stream_, entry.guard, entry.facts.size, kFreed);
                          stream_->Finish();
                          quarantine_.push_back(pointer);
                      }) &&
                      recycle;
    pass.Leave();
    if (held) {
        entry.poisoned = true;
        entry.prepared = {};
        quarantined_bytes_ += entry.GetPaddedSize();
    }
    const std::size_t keep = std::max(kQuarantineBytes, entry.GetPaddedSize());
    void* const outer = entry.outer.pointer;
    PoolGroup& group = *entry.group;
    if (!held) entries_.erase(pointer);
    lock.unlock();
    Report(faults);
    if (!held) {
        return pools_.Free(outer, {BlockState::Buffer, fences, Naming::Late, order.handle_escaped},
                           group, nullptr);
    }
    Flush(keep);
    return FreeResult::Freed;
}

bool BlockChecker::Flush(std::size_t keep) {
    for (bool any = false;; any = true) {
        Faults faults;
        std::unique_lock lock(mutex_);
        if (quarantined_bytes_ <= keep) return any;
        auto node = entries_.extract(quarantine_.front());
        quarantine_.pop_front();
        Entry& entry = node.mapped();
        quarantined_bytes_ -= entry.GetPaddedSize();
        // After a device fault it goes back unexamined.
        Succeeds([&] { Examine(entry, faults); });
        lock.unlock();
        Report(faults);
        entry.view = {};
        static_cast<void>(pools_.Free(entry.outer.pointer, {BlockState::Buffer, FenceSet()},
                                      *entry.group, nullptr));
    }
}

std::size_t BlockChecker::CheckAll() {
    Faults faults;
    std::unique_lock lock(mutex_);
    for (const auto& [pointer, entry] : entries_) {
        if (entry.freed != entry.poisoned) continue;
        if (entry.prepared.NeedsDeviceFence()) device_.FenceDevice();
        if (entry.prepared.Wait()) Examine(entry, faults);
    }
    lock.unlock();
    Report(faults);
    return faults.size();
}

std::size_t BlockChecker::GetQuarantined(MemoryType type) {
    const std::lock_guard lock(mutex_);
    std::size_t bytes = 0;
    for (const void* const pointer : quarantine_) {
        const Entry& entry = entries_.at(pointer);
        if (entry.facts.type == type) bytes += entry.GetPaddedSize();
    }
    return bytes;
}

PoolGroup* BlockChecker::FindGroup(const void* pointer) {
    const std::lock_guard lock(mutex_);
    const auto known = entries_.find(pointer);
    return known != entries_.end() && !known->second.freed ? known->second.group : nullptr;
}

std::optional<TimelinePtr> BlockChecker::FindStream(const void* pointer) {
    const std::lock_guard lock(mutex_);
    const auto known = entries_.find(pointer);
    return known == entries_.end() ? std::nullopt : std::optional(known->second.owner);
}

void BlockChecker::ForEachLive(const LiveVisitor& visit) {
    const std::lock_guard lock(mutex_);
    for (const auto& [pointer, entry] : entries_) {
        const BlockFacts& facts = entry.facts;
        if (!entry.freed) visit({pointer, facts.size, facts.type, facts.owner, facts.tag});
    }
}

Region BlockChecker::GetRegion(const Entry& entry, std::size_t offset) noexcept {
    const Block& outer = entry.outer;
    if (entry.facts.type == MemoryType::Device) return {Space::Device, outer.pointer, offset};
    if (outer.mapping == nullptr || outer.mapping->IsMapped())
        return {Space::Pageable, outer.pointer, offset};
    if (outer.handle != nullptr) return {Space::Device, outer.handle, offset};
    return {Space::Managed, outer.pointer, offset};
}

void BlockChecker::Paint(const Entry& entry, Timeline& stream, std::size_t offset,
                         std::size_t bytes, std::uint8_t value) {
    if (bytes == 0) return;
    const Region region = GetRegion(entry, offset);
    if (region.OnHost()) {
        std::memset(region.Address(), value, bytes);
    } else {
        stream.GetQueue().Fill(region, bytes, value, 1);
    }
}

void BlockChecker::Examine(const Entry& entry, Faults& faults) {
    PoolPass pass;
    if (!pass.TryEnter(entry.outer.pointer) || !entry.CanBeExamined()) return;
    // A live block stays where it is: another thread may be about to launch a kernel on it.
    if (entry.freed && entry.outer.mapping != nullptr) entry.outer.mapping->Map();
    const std::size_t end = entry.guard + entry.facts.size;
    ExamineRange(entry, 0, entry.guard, kGuard, "write before the start of", faults);
    if (entry.poisoned) {
        ExamineRange(entry, entry.guard, entry.facts.size, kFreed, "write after free to", faults);
    }
    ExamineRange(entry, end, kGuardBytes, kGuard, "write past the end of", faults);
}

void BlockChecker::ExamineRange(const Entry& entry, std::size_t offset, std::size_t bytes,
                                std::uint8_t expected, const char* fault, Faults& faults) {
    constexpr std::size_t kStep = 4 * kMiB;
    const bool on_device = !GetRegion(entry, 0).OnHost();
    std::vector<std::uint8_t> copy(on_device ? std::min(bytes, kStep) : 0);
    std::size_t changed = 0;
    std::size_t first = 0;
    for (std::size_t at = offset; at < offset + bytes; at += kStep) {
        const std::size_t size = std::min(kStep, offset + bytes - at);
        const std::uint8_t* begin = copy.data();
        if (on_device) {
            stream_->GetQueue().Copy({Space::Pageable, copy.data(), 0}, GetRegion(entry, at), size);
            FinishIfThrows(stream_.get(), [&] { stream_->Finish(); });
        } else {
            begin = static_cast<const std::uint8_t*>(entry.outer.pointer) + at;
        }
        if (begin[0] == expected && std::memcmp(begin, begin + 1, size - 1) == 0) continue;
        for (std::size_t i = 0; i < size; ++i) {
            if (begin[i] != expected && changed++ == 0) first = at + i;
        }
    }
    if (changed == 0) return;
    const auto from_start = static_cast<std::ptrdiff_t>(first - entry.guard);
    faults.push_back(std::string(fault) + " " + entry.facts.Describe() + ": " +
                     std::to_string(changed) + (changed == 1 ? " byte" : " bytes") +
                     " changed, the first at offset " + std::to_string(from_start));
    Paint(entry, *stream_, offset, bytes, expected);  // so that it is reported once
    stream_->Finish();
}

void BlockChecker::Report(const Faults& faults) noexcept {
    for (const std::string& fault : faults) ReportError("memory check", fault);
}

}  // namespace drv_gpu_lib::detail
