#include "src/diagnostics/trace_writer.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <chrono>
#include <cstdlib>
#include <deque>
#include <iomanip>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <sstream>
#include <thread>
#include <utility>
#include <vector>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/sizes.hpp"
#include "DrvGPU/detail/system/process.hpp"
#include "DrvGPU/detail/system/spin_lock.hpp"
#include "src/diagnostics/escape.hpp"
#include "src/system/file.hpp"
#include "src/system/log_file.hpp"
#include "src/system/threads.hpp"

namespace drv_gpu_lib::detail {
namespace {

std::string ToCell(std::string_view tag) {
    std::string cell = MakePrintable(tag);
    if (NeedsApostrophe(cell)) cell.insert(0, 1, '\'');
    // Semicolons are quoted too: where they separate cells, what follows one could be a formula.
    if (cell.find_first_of(",;\"") == std::string::npos) return cell;
    std::ostringstream quoted;
    quoted << std::quoted(cell, '"', '"');
    return quoted.str();
}

/// Rows as text, in the order of their times.
struct Rows {
    struct Row {
        std::uint64_t time_ns;
        std::size_t end;
    };
    std::string text;
    std::vector<Row> rows;
};

/// Each thread formats its rows into a buffer of its own, and a flush merges the buffers by time.
///
/// A write costs more than an allocation. So a row goes to the kernel at once, and survives a
/// crash, only while that takes a small share of its thread's time. Beyond that, rows go in
/// batches.
class FileTrace final : public ITrace {
public:
    explicit FileTrace(const std::string& path) : file_(path) {
        file_.Append(
            "op,id,bytes,stream,time_ns,type,tag,pool,"
            "route,from,to,duration_ns,link_bytes_per_s\n");
    }

    TraceMark NoteAllocation(const TraceRow& row) noexcept override {
        Shard& shard = GetShard();
        const std::lock_guard lock(shard.lock);
        if (shard.next_id % kIdsAtOnce == 0) shard.next_id = next_ids_.fetch_add(kIdsAtOnce);
        const std::uint64_t id = shard.next_id++;
        return {id, NoteBlock(shard, "alloc,", id, row, 0)};
    }

    void NoteFree(const TraceMark& allocation, const TraceRow& row) noexcept override {
        Shard& shard = GetShard();
        const std::lock_guard lock(shard.lock);
        NoteBlock(shard, "free,", allocation.id, row, allocation.time_ns + 1);
    }

    void NoteCopy(const CopyRow& row) noexcept override { NoteCopyAs("copy,", row); }
    void NoteCopied(const CopyRow& row) noexcept override { NoteCopyAs("copied,", row); }

    void Write() noexcept override {
        Shard& shard = GetShard();
        const Urgency urgency = shard.urgency.load(std::memory_order_relaxed);
        if (urgency == Urgency::Now) {
            const std::uint64_t before = GetTime();
            Flush();
            const std::uint64_t after = GetTime();
            const std::lock_guard lock(shard.lock);
            shard.paid_until =
                std::max(shard.paid_until, before) + ((after - before) * kWritingShare);
        } else if (urgency == Urgency::Full || exiting_ || !WakeFlusher()) {
            Flush();
        } else if (urgency == Urgency::Soon) {
            if (std::unique_lock lock(mutex_, std::try_to_lock); lock) FlushAndUnlock(lock);
        }
    }

    void Flush() noexcept override {
        if (IsForkedChild()) return;
        std::unique_lock lock(mutex_);
        FlushAndUnlock(lock);
    }

    [[nodiscard]] const LogFile& GetFile() const noexcept { return file_; }

    [[nodiscard]] bool Reopen() {
        const std::lock_guard lock(mutex_);
        return file_.Reopen();
    }

    /// Gives back its descriptor and buffers.
    void Retire() {
        const std::lock_guard lock(mutex_);
        file_.Close();
        for (Rows& rows : taken_) std::exchange(rows, {});
        std::exchange(merged_, {});
        for (Shard& shard : shards_) {
            const std::lock_guard shard_lock(shard.lock);
            if (shard.noted.rows.empty()) std::exchange(shard.noted, {});
        }
    }

    void FlushForExit() noexcept {
        exiting_ = true;
        Flush();
    }

private:
    enum class Urgency : std::uint8_t {
        Now,  ///< The thread has time to write each row.
        Later,
        Soon,  ///< A batch is ready, unless another thread is writing.
        Full,
    };

    struct alignas(128) Shard {
        SpinLock lock;
        std::atomic<Urgency> urgency{Urgency::Later};
        Rows noted;
        std::uint64_t next_id = 0;
        std::uint64_t time_ns = 0;
        /// Its rows are written at once only while this is less than kBurstNs ahead.
        std::uint64_t paid_until = 0;
        std::string tag;
        std::string pool;
        std::string cells = ",";  ///< Of those two.
    };

    static constexpr std::size_t kShards = 32;
    static constexpr std::uint64_t kIdsAtOnce = 1024;
    /// A thread spends a twentieth of its time on single rows at most, after a first 25 ms.
    static constexpr std::uint64_t kWritingShare = 20;
    static constexpr std::uint64_t kBurstNs = 25'000'000 * kWritingShare;
    /// Rows that come closer together than this stay in batches.
    static constexpr std::uint64_t kBusyRowNs = 20'000;
    static constexpr std::chrono::nanoseconds kLongestDelay = std::chrono::milliseconds(5);
    static constexpr std::size_t kBatchBytes = 64 * kKiB;

    [[nodiscard]] Shard& GetShard() noexcept {
        static std::atomic<std::size_t> threads{0};
        thread_local const std::size_t index = threads++ % kShards;
        return shards_[index];
    }

    [[nodiscard]] std::uint64_t GetTime() const noexcept {
        const std::chrono::nanoseconds elapsed = std::chrono::steady_clock::now() - start_;
        return static_cast<std::uint64_t>(elapsed.count());
    }

    /// The cells of a tag and a pool.
    [[nodiscard]] static const std::string& GetCells(Shard& shard, std::string_view tag,
                                                     std::string_view pool) {
        if (tag != shard.tag || pool != shard.pool) {
            shard.cells = ToCell(tag) + ',' + ToCell(pool);
            shard.tag = tag;
            shard.pool = pool;
        }
        return shard.cells;
    }

    std::uint64_t NoteBlock(Shard& shard, std::string_view op, std::uint64_t id,
                            const TraceRow& row, std::uint64_t earliest) noexcept {
        return Note(shard, earliest, [&](std::string& text, std::uint64_t time) {
            std::array<char, 128> line{};
            char* end = line.data() + op.copy(line.data(), op.size());
            for (const std::uint64_t number : {id, row.bytes, row.stream, time}) {
                end = std::to_chars(end, end + 20, number).ptr;
                *end++ = ',';
            }
            const std::string_view type = ToString(row.type);
            end += type.copy(end, type.size());
            *end++ = ',';
            text.append(line.data(), end)
                .append(GetCells(shard, row.tag, row.pool))
                .append(",,,,,\n");
        });
    }

    void NoteCopyAs(std::string_view op, const CopyRow& row) noexcept {
        Shard& shard = GetShard();
        const std::lock_guard lock(shard.lock);
        Note(shard, 0, [&](std::string& text, std::uint64_t time) {
            const auto if_known = [](std::uint64_t number) {
                return number == 0 ? std::string() : std::to_string(number);
            };
            text.append(op).append(if_known(row.id)).push_back(',');
            for (const std::uint64_t number : {row.bytes, row.stream, time}) {
                text.append(std::to_string(number)).push_back(',');
            }
            text.append(",").append(GetCells(shard, row.tag, {})).append(",");
            text.append(ToString(row.kind.route)).append(",").append(ToString(row.kind.from));
            text.append(",").append(ToString(row.kind.to)).append(",");
            text.append(if_known(row.duration_ns)).append(",");
            text.append(if_known(row.link_bytes_per_s)).push_back('\n');
        });
    }

    /// Has `format(text, time)` add a row, and gives its time, which is `earliest` or later. The
    /// caller has the shard's lock.
    template <typename Format>
    std::uint64_t Note(Shard& shard, std::uint64_t earliest, Format format) noexcept {
        shard.urgency.store(Urgency::Later, std::memory_order_relaxed);
        if (ended_) return 0;
        const std::uint64_t gap_from = shard.time_ns;
        const std::uint64_t time = shard.time_ns = std::max({GetTime(), earliest, shard.time_ns});
        const bool noted = Succeeds([&] {
            format(shard.noted.text, time);
            shard.noted.rows.push_back({time, shard.noted.text.size()});
        });
        if (!noted) lost_a_row_ = true;
        const std::size_t bytes = shard.noted.text.size();
        if (shard.paid_until <= time + kBurstNs) {
            shard.urgency.store(Urgency::Now, std::memory_order_relaxed);
            return time;
        }
        if (time - gap_from < kBusyRowNs) {
            shard.paid_until = std::max(shard.paid_until, time + kBurstNs + kLongestDelay.count());
        }
        if (!noted || bytes >= kBatchBytes) {
            const bool full = !noted || bytes >= 8 * kBatchBytes;
            shard.urgency.store(full ? Urgency::Full : Urgency::Soon, std::memory_order_relaxed);
        }
        return time;
    }

    /// Makes sure that a thread will write the rows that nothing else does. False if none can run.
    [[nodiscard]] bool WakeFlusher() noexcept {
        if (flusher_runs_ || flusher_runs_.exchange(true)) return true;
        const auto run = [this] {
            for (bool wrote = true; wrote;) {
                std::this_thread::sleep_for(kLongestDelay);
                std::unique_lock lock(mutex_);
                wrote = FlushAndUnlock(lock);
            }
            flusher_runs_ = false;
            Flush();
        };
        const bool started = Succeeds([&] { Thread("drvgpu-trace", run).Detach(); });
        if (!started) flusher_runs_ = false;
        return started;
    }

    /// Says whether there were rows.
    bool FlushAndUnlock(std::unique_lock<std::mutex>& lock) noexcept {
        // With all shards locked at once, no row is taken without the rows that came before it.
        for (Shard& shard : shards_) shard.lock.lock();
        for (std::size_t i = 0; i < kShards; ++i) {
            if (!shards_[i].noted.rows.empty()) std::swap(shards_[i].noted, taken_[i]);
            shards_[i].lock.unlock();
        }
        bool wrote = false;
        Attempt("the trace ends here", [&] {
            const std::unique_lock held = std::move(lock);  // The error handler may allocate.
            if (ended_) return;
            try {
                if (lost_a_row_) throw std::bad_alloc();
                wrote = WriteTaken();
            } catch (...) {
                ended_ = true;
                throw;
            }
        });
        return wrote;
    }

    bool WriteTaken() {
        struct Cursor {
            const Rows* source;
            const Rows::Row* row;
            std::size_t begin;
        };
        std::array<Cursor, kShards> cursors{};
        auto last = cursors.begin();
        for (const Rows& rows : taken_) {
            if (!rows.rows.empty()) *last++ = {&rows, rows.rows.data(), 0};
        }
        if (last == cursors.begin()) return false;
        merged_.clear();
        while (last != cursors.begin() + 1) {
            const auto next = std::min_element(
                cursors.begin(), last,
                [](const Cursor& a, const Cursor& b) { return a.row->time_ns < b.row->time_ns; });
            merged_.append(next->source->text, next->begin, next->row->end - next->begin);
            next->begin = next->row->end;
            if (next->row++ == &next->source->rows.back()) *next = *--last;
        }
        const std::string_view rest =
            std::string_view(cursors[0].source->text).substr(cursors[0].begin);
        file_.Append(merged_.empty() ? rest : merged_.append(rest));
        for (Rows& rows : taken_) {
            rows.text.clear();
            rows.rows.clear();
        }
        return true;
    }

    const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
    std::atomic<bool> ended_{false};
    std::atomic<bool> lost_a_row_{false};
    std::atomic<bool> exiting_{false};
    std::atomic<bool> flusher_runs_{false};
    std::array<Shard, kShards> shards_;

    std::atomic<std::uint64_t> next_ids_{0};

    alignas(128) std::mutex mutex_;
    LogFile file_;
    std::array<Rows, kShards> taken_;
    std::string merged_;
};

/// Never destroyed. A trace stays, so that a later manager adds to that of an earlier one.
struct OpenTraces {
    static OpenTraces& Get() {
        static auto* const traces = new OpenTraces;
        return *traces;
    }

    /// Retires the oldest that no manager has, so that a file for each job takes few descriptors.
    void RetireUnused() {
        constexpr std::size_t kMostOpen = 32;
        for (auto next = open.begin(); next != open.end() && open.size() > kMostOpen;) {
            const bool unused = next->use_count() == 1;
            if (unused) (*next)->Retire();
            next = unused ? open.erase(next) : std::next(next);
        }
    }

    std::mutex mutex;
    std::deque<FileTrace> all;
    std::map<std::string, FileTrace*> by_path;
    /// These own nothing, and only count a trace's managers.
    std::list<std::shared_ptr<FileTrace>> open;
};

void FlushAllForExit() {
    if (IsForkedChild()) return;
    OpenTraces& traces = OpenTraces::Get();
    const std::lock_guard lock(traces.mutex);
    for (FileTrace& trace : traces.all) trace.FlushForExit();
}

}  // namespace

std::shared_ptr<ITrace> OpenTrace(const std::string& path) {
    OpenTraces& traces = OpenTraces::Get();
    const HeldReports reports;
    const std::lock_guard lock(traces.mutex);
    if (traces.by_path.empty() && std::atexit(FlushAllForExit) != 0) throw std::bad_alloc();
    FileTrace*& known = traces.by_path[ResolvePath(path)];
    for (const std::shared_ptr<FileTrace>& trace : traces.open) {
        if (trace.get() == known ? known->GetFile().IsInPlace() : trace->GetFile().IsAt(path))
            return trace;
    }
    if (known == nullptr || !known->GetFile().IsInPlace() || !known->Reopen()) {
        known = &traces.all.emplace_back(path);
        if (const std::string& notice = known->GetFile().GetNotice(); !notice.empty())
            ReportError("trace", notice);
    }
    std::shared_ptr<FileTrace> opened = traces.open.emplace_back(known, [](FileTrace* /*kept*/) {});
    traces.RetireUnused();
    return opened;
}

}  // namespace drv_gpu_lib::detail
