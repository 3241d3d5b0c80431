#include "DrvGPU/diagnostics/trace_writer.hpp"

#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <map>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/process.hpp"
#include "src/diagnostics/escape.hpp"
#include "src/system/log_file.hpp"

namespace drv_gpu_lib::detail {
namespace {

std::string ToCell(std::string_view tag) {
    std::string cell = MakePrintable(tag);
    if (NeedsApostrophe(cell)) cell.insert(0, 1, '\'');
    // Semicolons are quoted too: where they separate cells, what follows one could be a formula.
    if (cell.find_first_of(",;\"") == std::string::npos) return cell;
    std::string quoted = "\"";
    for (const char letter : cell) quoted.append(letter == '"' ? 2 : 1, letter);
    return quoted + '"';
}

/// Each row goes to the kernel at once, so a trace is whole up to the moment of a crash.
class FileTraceWriter final : public TraceWriter {
public:
    explicit FileTraceWriter(const std::string& path) : file_(path) {
        file_.Append("op,id,bytes,stream,time_ns,type,tag\n");
    }

    std::uint64_t WriteAllocation(const Row& row) noexcept override {
        const std::uint64_t id = next_id_++;
        Write("alloc,", id, row);
        return id;
    }
    void WriteFree(std::uint64_t id, const Row& row) noexcept override { Write("free,", id, row); }

private:
    void Write(const char* op, std::uint64_t id, const Row& row) noexcept {
        Attempt("the trace ends here", [&] {
            const std::lock_guard lock(mutex_);
            if (failed_) return;
            failed_ = true;  // until the row is out: the error handler may allocate
            const std::size_t stream =
                streams_.try_emplace(row.stream, streams_.size()).first->second;
            const std::chrono::nanoseconds time = std::chrono::steady_clock::now() - start_;
            file_.Append(op + std::to_string(id) + ',' + std::to_string(row.bytes) + ',' +
                         std::to_string(stream) + ',' + std::to_string(time.count()) + ',' +
                         ToString(row.type) + ',' + ToCell(row.tag) + '\n');
            failed_ = false;
        });
    }

    LogFile file_;
    std::mutex mutex_;
    std::unordered_map<std::uint64_t, std::size_t> streams_;
    std::atomic<std::uint64_t> next_id_{0};
    bool failed_ = false;
    const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// Never destroyed. A writer stays open so that a later manager adds to the trace of an earlier
/// one.
struct OpenWriters {
    std::mutex mutex;
    std::map<std::string, std::shared_ptr<TraceWriter>> by_path;
};

}  // namespace

std::shared_ptr<TraceWriter> TraceWriter::Open(const std::string& path) {
    static auto* const writers = new OpenWriters;
    const std::lock_guard lock(writers->mutex);
    std::shared_ptr<TraceWriter>& writer = writers->by_path[ResolvePath(path)];
    if (!writer) writer = std::make_shared<FileTraceWriter>(path);
    return writer;
}

}  // namespace drv_gpu_lib::detail
