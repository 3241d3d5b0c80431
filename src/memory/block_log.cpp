#include "src/memory/block_log.hpp"

#include <algorithm>

#include "src/diagnostics/escape.hpp"

namespace drv_gpu_lib::detail {

std::string BlockFacts::Describe() const {
    return std::to_string(size) + " bytes of " + ToString(type) + " memory at " +
           FormatAddress(pointer) + (tag.empty() ? "" : " tagged '" + MakePrintable(tag, 60) + "'");
}

BlockLog::BlockLog(const std::string& trace_path, std::atomic<std::size_t>& followed)
    : trace_(trace_path.empty() ? nullptr : TraceWriter::Open(trace_path)), followed_(followed) {}

void BlockLog::Add(const BlockFacts& block, std::uint64_t stream) {
    if (block.tag.empty() && !trace_) return;
    TraceWriter::Row row{block.size, stream, block.type, block.tag};
    std::unique_lock lock(mutex_);
    const auto tag = tags_.try_emplace(block.tag).first;
    Entry& entry = entries_.emplace(block.pointer, Entry{row, block.owner, tag, 0}).first->second;
    entry.row.tag = tag->first;
    UsageStatistics& usage = tag->second;
    usage.live_bytes += block.size;
    usage.total_bytes += block.size;
    ++usage.live_count;
    ++usage.total_count;
    usage.peak_bytes = std::max(usage.peak_bytes, usage.live_bytes);
    ++followed_;
    lock.unlock();
    // Nobody else has the pointer yet, so the entry stays.
    if (trace_) entry.trace_id = trace_->WriteAllocation(row);
}

void BlockLog::Remove(const void* pointer, BlockState owner, const Timeline* stream) noexcept {
    std::unique_lock lock(mutex_);
    const auto known = entries_.find(pointer);
    if (known == entries_.end() || known->second.owner != owner) return;
    Entry entry = known->second;
    entries_.erase(known);
    --followed_;
    lock.unlock();
    if (stream != nullptr) entry.row.stream = stream->GetSerial();
    // The tag outlives the write: Reset drops only tags with no live block.
    if (trace_) trace_->WriteFree(entry.trace_id, entry.row);
    lock.lock();
    entry.tag->second.live_bytes -= entry.row.bytes;
    --entry.tag->second.live_count;
}

std::string BlockLog::FindTag(const void* pointer) {
    const std::lock_guard lock(mutex_);
    const auto known = entries_.find(pointer);
    return known == entries_.end() ? std::string() : known->second.tag->first;
}

std::vector<TagStatistics> BlockLog::GetTags() {
    std::vector<TagStatistics> tags;
    std::unique_lock lock(mutex_);
    for (const auto& [name, usage] : tags_) {
        if (!name.empty()) tags.push_back({usage, name});
    }
    lock.unlock();
    std::stable_sort(tags.begin(), tags.end(), [](const TagStatistics& a, const TagStatistics& b) {
        return a.live_bytes > b.live_bytes;
    });
    return tags;
}

void BlockLog::Reset() {
    const std::lock_guard lock(mutex_);
    for (auto tag = tags_.begin(); tag != tags_.end();) {
        UsageStatistics& usage = tag->second;
        usage = {usage.live_bytes, usage.live_count, usage.live_bytes, 0, 0};
        tag = usage.live_count == 0 ? tags_.erase(tag) : std::next(tag);
    }
}

}  // namespace drv_gpu_lib::detail
