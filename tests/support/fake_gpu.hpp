#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace drv_gpu_lib::test::fake {

/// The results that CUDA and HIP give the same number.
enum Status : std::uint16_t {
    Success = 0,
    InvalidValue = 1,
    NoMemory = 2,
    InvalidDevice = 101,
    InvalidContext = 201,
    InvalidHandle = 400,
    NotReady = 600,
    IllegalAddress = 700,
    PeerAlreadyEnabled = 704,
    AlreadyRegistered = 712,
    NotRegistered = 713,
    NotSupported = 801,
    CaptureInvalidated = 901,
    Unknown = 999,
};

enum class Kind : std::uint8_t { Device, Pinned, Managed, Registered, Mapped };

/// An allocation, a registered range, or one mapping of virtual memory.
struct Area {
    std::uintptr_t begin = 0;
    std::size_t size = 0;
    Kind kind = Kind::Device;
    int device = 0;
    /// For a mapping, a bit for each device that may use it.
    unsigned access = 0;
    bool on_host = false;
};

/// Physical pages. Those that can be mapped twice are a file.
enum class PageKind : std::uint8_t { Plain, Shareable, OnHost, Imported };

/// What the driver tells of a stream's capture.
struct CaptureInfo {
    /// The same in CUDA and HIP: none, active, failed.
    int status = 0;
    /// Also the handle of its graph.
    std::uint64_t id = 0;
    void* const* nodes = nullptr;
    std::size_t count = 0;
};

struct Settings {
    bool concurrent_managed = true;
    bool peers = true;
    int rocm_major = 6;
    /// How many polls find a piece of work unfinished although its time has come.
    unsigned unlucky_polls = 0;
    /// As WSL2 does, though it claims to have them.
    bool refuses_rdma_pages = false;
    bool integrated = false;
    /// What the driver says is free, in place of the truth.
    std::optional<std::size_t> claimed_free{};
};

struct CopyShape {
    std::size_t width = 0;
    std::size_t height = 1;
    std::size_t dst_pitch = 0;
    std::size_t src_pitch = 0;
};

/// The violation of giving a handle back with another device current, or none.
inline constexpr const char* kReleaseElsewhere = "release without its device current";
/// The violation of giving memory back too early.
inline constexpr const char* kReleaseInUse = "release of memory that queued work uses";

/// Two GPUs in host memory, which hold their caller to the documented rules and no further.
///
/// Work runs as late as the rules allow: only when a wait or a poll covers it, on the thread that
/// asks. A missing wait therefore gives wrong bytes every time. `current` is the calling thread's
/// device, or -1 for none. All calls are thread-safe.
class Gpu {
public:
    static constexpr int kDevices = 2;
    static constexpr std::size_t kMemory = std::size_t{2} << 30U;
    static constexpr std::size_t kPage = std::size_t{2} << 20U;

    /// `rerecords` says whether an event may be recorded again while it is pending.
    explicit Gpu(bool rerecords) : rerecords_(rerecords) {}

    /// Whether this thread is in a call of any Gpu, whose host memory is not the library's.
    [[nodiscard]] static bool IsInCall() noexcept { return Mutex::held; }

    /// Also brings back a device that was lost.
    void Configure(const Settings& settings);
    [[nodiscard]] Settings GetSettings();
    void Violate(const char* rule);
    [[nodiscard]] std::vector<std::string> TakeViolations();
    /// Allocations, mappings, reservations, streams, events and references to contexts.
    [[nodiscard]] std::size_t CountHandles();
    /// The device pages that were made so that RDMA can use them.
    [[nodiscard]] std::atomic<std::size_t>& GetRdmaCount() noexcept { return rdma_pages_; }

    Status Retain(int device);
    Status Release(int device);
    Status EnablePeer(int current, int peer);
    Status GetFreeMemory(int current, std::size_t* free, std::size_t* total);

    Status Allocate(int current, Kind kind, std::size_t bytes, void** pointer);
    Status Register(int current, void* pointer, std::size_t bytes, bool read_only);
    /// Undoes either of those two. Kind::Device covers managed memory too.
    Status Free(int current, Kind kind, const void* pointer);
    /// For mapped virtual memory, the extent is the reservation's.
    [[nodiscard]] std::optional<Area> Examine(const void* pointer);
    /// The reserved addresses that hold it, or an Area of no size.
    [[nodiscard]] Area FindAddresses(const void* pointer);
    /// As Examine, but in reserved addresses it gives the one mapping.
    [[nodiscard]] std::optional<Area> FindMapping(const void* pointer);
    /// Checks a prefetch or an advice.
    Status Hint(int current, const void* pointer, std::size_t bytes);

    Status Reserve(std::size_t bytes, std::uintptr_t* address);
    Status Unreserve(std::uintptr_t address, std::size_t bytes);
    Status CreatePages(int device, std::size_t bytes, PageKind kind, std::uintptr_t* handle);
    Status ExportPages(std::uintptr_t handle, int* descriptor);
    Status ImportPages(int current, int descriptor, std::uintptr_t* handle);
    /// Counts the opens of an allocation's IPC handle, as if by another process.
    Status OpenIpc(int current, const void* pointer);
    Status CloseIpc(const void* pointer);
    Status ReleasePages(std::uintptr_t handle);
    Status Map(std::uintptr_t address, std::size_t bytes, std::uintptr_t handle);
    Status Unmap(std::uintptr_t address, std::size_t bytes);
    Status Grant(std::uintptr_t address, std::size_t bytes, int device);

    Status CreateStream(int current, bool blocking, void** stream);
    Status DestroyStream(int current, void* stream);
    Status GetStreamDevice(int current, void* stream, int* device);
    Status FinishStream(int current, void* stream, bool wait);
    Status FinishDevice(int current);

    /// Work on a capturing stream becomes nodes, and events fork and join. Whatever would break a
    /// real capture is a violation.
    void BeginCapture(void* stream);
    void FailCapture(void* stream);
    /// The graph, or 0 if the capture has failed.
    std::uint64_t EndCapture(void* stream);
    /// Runs the nodes in a random order that their edges allow.
    Status LaunchGraph(std::uint64_t graph, void* stream);
    /// Its user objects end when its last launch has run.
    void DestroyGraph(std::uint64_t graph);
    /// A capture that takes no work: any use of the stream is a violation.
    void SetCapturing(void* stream, bool capturing);
    [[nodiscard]] bool IsCapturing(void* stream);
    [[nodiscard]] CaptureInfo GetCaptureInfo(void* stream);
    /// With null `nodes` it gives their count.
    Status ListDependencies(void* node, void** nodes, std::size_t* count);
    /// With `replace`, the stream forgets those that it had.
    Status AddDependencies(void* stream, const std::vector<void*>& nodes, bool replace = false);
    [[nodiscard]] std::size_t CountGraphObjects();
    [[nodiscard]] void* CreateUserObject(std::function<void()> on_end);
    /// Moves the object into a graph; into none, for 0.
    Status MoveUserObject(void* object, std::uint64_t graph);
    void DestroyGraphs();

    Status CreateEvent(int current, bool timed, void** event);
    /// Another handle for the same event.
    Status OpenEvent(int current, void* original, void** event);
    Status DestroyEvent(int current, void* event);
    Status Record(int current, void* event, void* stream);
    Status Await(int current, void* stream, void* event);
    Status FinishEvent(int current, void* event, bool wait);
    Status GetMilliseconds(void* start, void* end, float* milliseconds);

    /// A pageable source is read at once, and a pageable destination makes the call block.
    Status Copy(int current, void* stream, void* dst, const void* src, const CopyShape& shape);
    Status Fill(int current, void* stream, void* dst, std::size_t count, std::uint32_t pattern,
                std::size_t pattern_bytes);
    /// A kernel that uses `bytes` at `memory`. If it cannot reach them, the device is lost when it
    /// runs.
    Status Launch(int current, void* stream, const void* memory, std::size_t bytes,
                  std::chrono::microseconds duration, std::function<void()> work);

private:
    using Clock = std::chrono::steady_clock;
    struct Mutex {
        // NOLINTBEGIN(readability-identifier-naming): the names that std::unique_lock calls.
        void lock() {
            inner.lock();
            held = true;
        }
        void unlock() {
            held = false;
            inner.unlock();
        }
        // NOLINTEND(readability-identifier-naming)
        static inline thread_local bool held = false;
        std::mutex inner;
    };
    using Lock = std::unique_lock<Mutex>;
    /// Names a piece of work. One that is not in `pending_` is done.
    using Serial = std::uint64_t;

    struct Span {
        std::uintptr_t begin = 0;
        std::size_t size = 0;
    };
    struct Work {
        std::function<void()> run{};
        std::array<Span, 2> uses{};
        std::vector<Serial> after{};
        int device = 0;
        Clock::time_point due{};
        unsigned polls = 0;
    };
    struct Queue {
        int device = 0;
        bool blocking = true;
        Serial last = 0;
        /// 0 outside one.
        std::uint64_t capture = 0;
        std::vector<void*> last_nodes{};
    };
    struct Marker {
        int device = 0;
        bool timed = false;
        Serial work = 0;
        Clock::time_point due{};
        std::uint64_t capture = 0;
        std::vector<void*> nodes{};
        std::uintptr_t original = 0;
    };
    struct Node {
        Work work;
        Clock::duration duration{};
        std::vector<void*> dependencies;
    };
    struct Graph {
        bool takes_work = true;
        bool failed = false;
        std::vector<void*> nodes{};
        std::vector<std::shared_ptr<void>> objects{};
    };
    struct Pages {
        std::size_t size = 0;
        int device = 0;
        PageKind kind = PageKind::Plain;
        int file = -1;
    };
    struct Device {
        int references = 0;
        std::size_t used = 0;
        bool reaches_peer = false;
        Status fault = Success;
    };
    enum class Reach : std::uint8_t { Pageable, Known, Invalid };

    // These need the lock.
    Status Refuse(const char* rule, Status status);
    Status Enter(int current);
    Status Leave(int current, int owner);
    [[nodiscard]] Device& GetDevice(int device) {
        return devices_.at(static_cast<std::size_t>(device));
    }
    [[nodiscard]] Area* FindArea(std::uintptr_t address);
    [[nodiscard]] std::optional<Span> FindReservation(std::uintptr_t address) const;
    [[nodiscard]] Reach Classify(int device, Span span, bool by_kernel);
    void RequireUnused(Span span);
    [[nodiscard]] Queue* FindQueue(int current, void* stream);
    /// A created stream, or the per-thread one of device 0; else null.
    [[nodiscard]] Queue* FindCapturable(void* stream);
    static constexpr std::uintptr_t kPerThread = 2;
    Status EnterQueue(int current, void* stream, Queue** queue);
    Status BreakCapture(std::uint64_t capture, const char* rule);
    template <typename Visit>
    void ForEachQueue(Visit visit) {
        for (auto& entry : streams_) visit(entry.second);
        for (auto& entry : implicit_streams_) visit(entry.second);
    }
    void AddNode(Queue& queue, Work work, Clock::duration duration);
    Status AwaitInCapture(Queue& queue, const Marker& marker);
    void EraseGraph(std::uint64_t graph);
    [[nodiscard]] Marker* FindMarker(void* event);
    [[nodiscard]] std::vector<Serial> ListEarlier(const Queue& queue) const;
    [[nodiscard]] std::vector<Serial> ListWork(int device) const;
    Serial Enqueue(Queue& queue, Work work, Clock::duration duration = {});
    void Run(std::vector<Serial> goals);
    /// May let go of the lock while it waits.
    Status Finish(Lock& lock, int device, std::vector<Serial> goals, bool wait);

    const bool rerecords_;
    Mutex mutex_;
    Settings settings_;
    std::atomic<std::size_t> rdma_pages_{0};
    std::vector<std::string> violations_;
    std::array<Device, kDevices> devices_{};
    std::map<std::uintptr_t, Area> areas_;
    std::map<std::uintptr_t, std::size_t> reservations_;
    std::map<std::uintptr_t, Pages> pages_;
    std::multiset<std::uintptr_t> opened_;
    std::map<std::uintptr_t, Queue> streams_;
    /// The legacy and per-thread streams, by device and thread; thread 0 is the legacy one.
    std::map<std::pair<int, std::uint64_t>, Queue> implicit_streams_;
    std::map<std::uintptr_t, Marker> events_;
    std::map<Serial, Work> pending_;
    std::map<std::uint64_t, Graph> graphs_;
    std::map<void*, Node> nodes_;
    std::map<void*, std::shared_ptr<void>> loose_objects_;
    /// Handles and serials never recur, so a dead one is always noticed.
    std::uintptr_t next_ = 0x1000;
};

[[nodiscard]] inline std::uintptr_t ToNumber(const void* pointer) noexcept {
    return reinterpret_cast<std::uintptr_t>(pointer);
}

[[nodiscard]] inline void* ToPointer(std::uintptr_t number) noexcept {
    return reinterpret_cast<void*>(number);
}

/// An IPC handle starts with what it stands for. The rest is not read.
template <typename Handle>
[[nodiscard]] Handle ToIpcHandle(void* object) noexcept {
    Handle handle{};
    std::memcpy(&handle, static_cast<const void*>(&object), sizeof object);
    return handle;
}
template <typename Handle>
[[nodiscard]] void* FromIpcHandle(const Handle& handle) noexcept {
    void* object = nullptr;
    std::memcpy(static_cast<void*>(&object), &handle, sizeof object);
    return object;
}

}  // namespace drv_gpu_lib::test::fake
