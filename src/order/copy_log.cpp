#include "src/order/copy_log.hpp"

#include <algorithm>
#include <exception>
#include <utility>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/detail/system/thread_state.hpp"
#include "src/order/moves.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// Further copies get no time.
constexpr std::size_t kMostRunningCopies = 4096;

thread_local TracedCopy* innermost_copy = nullptr;
std::atomic<std::uint64_t> last_copy_id{0};

std::uint64_t CountNanosecondsSince(std::chrono::steady_clock::time_point start) noexcept {
    const std::chrono::nanoseconds elapsed = std::chrono::steady_clock::now() - start;
    return std::max<std::uint64_t>(static_cast<std::uint64_t>(elapsed.count()), 1);
}

}  // namespace

std::shared_ptr<void> CopyLog::Attach(ITrace& trace) {
    // A trace is of use without the link's speed.
    std::call_once(measured_, [this] { Succeeds([this] { MeasureLink(); }); });
    const auto detach = [this](ITrace* leaving) {
        if (IsProcessHalted()) return;
        Collect();
        leaving->Flush();
        const std::lock_guard lock(mutex_);
        attached_.erase(std::find(attached_.begin(), attached_.end(), leaving));
        trace_ = attached_.empty() ? nullptr : attached_.back();
    };
    std::unique_lock lock(mutex_);
    attached_.push_back(&trace);
    trace_ = &trace;
    lock.unlock();
    return std::shared_ptr<ITrace>(&trace, detach);
}

void CopyLog::MeasureLink() {
    constexpr std::size_t kBytes = 32 * kMiB;
    IBackend& backend = device_.GetBackend();
    if (!backend.GetDeviceInfo().is_gpu || backend.GetDeviceInfo().integrated) return;
    const Allocation pinned = device_.AllocateOnce({kBytes, MemoryType::Shared});
    const Allocation memory = device_.AllocateOnce({kBytes});
    const Stream stream(backend);
    const TimelinePtr timeline = StreamRef(stream).Resolve(backend);
    const auto measure = [&](const Region& dst, const Region& src) {
        std::uint64_t shortest = kUnlimited;
        for (int round = 0; round < 3; ++round) {
            const auto start = std::chrono::steady_clock::now();
            timeline->GetQueue().CopyAndFinish(dst, src, kBytes);
            shortest = std::min(shortest, CountNanosecondsSince(start));
        }
        return kBytes * 1'000'000'000 / shortest;
    };
    const Region host{Space::Pinned, pinned.block.pointer, 0};
    const Region device{Space::Device, memory.block.pointer, 0};
    upload_rate_ = measure(device, host);
    download_rate_ = measure(host, device);
}

void CopyLog::CollectFirst(std::size_t patience) noexcept {
    std::unique_lock lock(mutex_);
    for (auto copy = running_.begin(); copy != running_.end() && patience != 0;) {
        bool finished = true;
        // A copy that failed has no time, and nor has one on an OpenCL queue without profiling.
        Succeeds([&] {
            finished = copy->end.IsReady();
            if (!finished) return;
            const double seconds = copy->end.Get()->GetSecondsSince(*copy->start.Get());
            copy->row.duration_ns = static_cast<std::uint64_t>(std::max(seconds * 1e9, 1.0));
            copy->trace->NoteCopied(copy->row);
        });
        copy = finished ? running_.erase(copy) : std::next(copy);
        if (!finished) --patience;
    }
    lock.unlock();
    if (ITrace* const trace = trace_) trace->Write();
}

void TracedCopy::Begin(CopyLog& log, Timeline& stream, bool blocking) {
    ITrace* const trace = log.trace_;
    // A captured copy is made when the graph runs, where nothing of ours sees it.
    if (trace == nullptr || IsCapturing(stream)) return;
    if (blocking) {
        stream.FinishHeld();
    } else {
        start_ = stream.Record(/*timed=*/true);
    }
    trace_ = trace;
    log_ = &log;
    stream_ = &stream;
    blocking_ = blocking;
    exceptions_ = std::uncaught_exceptions();
    outer_ = std::exchange(innermost_copy, this);
    since_ = std::chrono::steady_clock::now();
}

void TracedCopy::Add(CopyKind kind, std::size_t bytes) noexcept {
    if (innermost_copy == nullptr || bytes == 0) return;
    std::vector<CopyRow>& rows = innermost_copy->rows_;
    const auto same = std::find_if(rows.begin(), rows.end(),
                                   [&](const CopyRow& row) { return row.kind == kind; });
    if (same != rows.end()) {
        same->bytes += bytes;
    } else {
        Attempt("the trace misses a copy", [&] { rows.push_back({kind, bytes, 0, {}}); });
    }
}

void TracedCopy::Add(Route route, const Region& dst, const Region& src,
                     std::size_t bytes) noexcept {
    if (innermost_copy == nullptr || bytes == 0) return;
    CopyKind kind{route, Examine(src), Examine(dst)};
    if (route == Route::Direct && !kind.IsUpload() && !kind.IsDownload())
        kind.route = Route::OnDevice;
    Add(kind, bytes);
}

CopySpace TracedCopy::Examine(const Region& end) noexcept {
    Space space = end.space;
    if (space == Space::Pageable && innermost_copy != nullptr) {
        Succeeds([&] {  // It is otherwise taken for pageable, as the copy took it.
            auto* const driver = innermost_copy->log_->device_.GetBackend().Find<IPointerImport>();
            if (driver != nullptr) space = driver->ClassifyHostRange(end.Address(), 1);
        });
    }
    return kCopySpaces[static_cast<std::size_t>(space)];
}

void TracedCopy::End() noexcept {
    const std::uint64_t elapsed = CountNanosecondsSince(since_);
    innermost_copy = outer_;
    if (std::uncaught_exceptions() != exceptions_) return;
    const bool timed = rows_.size() == 1;
    Event end;
    if (timed && !blocking_)
        Succeeds([&] { end = stream_->Record(/*timed=*/true); });  // or no time
    for (CopyRow& row : rows_) {
        row.stream = stream_->GetSerial();
        if (this_thread.tag != nullptr) row.tag = *this_thread.tag;
        if (row.kind.IsUpload()) row.link_bytes_per_s = log_->upload_rate_;
        if (row.kind.IsDownload()) row.link_bytes_per_s = log_->download_rate_;
        if (timed && blocking_) row.duration_ns = elapsed;
        if (end.Get() != nullptr) row.id = ++last_copy_id;
        trace_->NoteCopy(row);
    }
    if (end.Get() != nullptr) {
        rows_.front().tag = {};  // It may end before the copy does.
        Succeeds([&] {           // Or the copy has no time.
            const std::lock_guard lock(log_->mutex_);
            if (log_->running_.size() == kMostRunningCopies) return;
            log_->running_.push_back({trace_, rows_.front(), start_, end});
        });
    }
    log_->CollectFirst(1);
}

}  // namespace drv_gpu_lib::detail
