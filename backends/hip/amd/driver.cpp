#include "backends/hip/amd/driver.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <shared_mutex>
#include <thread>

#include "DrvGPU/detail/system/spin_lock.hpp"
#include "backends/hip/amd/virtual_memory.hpp"
#include "backends/release.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// How many kept streams a new one looks at, so that its cost does not grow with their number.
constexpr std::size_t kMostKeptTried = 4;

struct AmdEvent {
    void* native = nullptr;
    /// It names a node of a graph, and the runtime's time for it is that of an earlier record.
    bool captured = false;
    /// It is an IPC event, which has no time, and whose state is in shared memory.
    bool shared = false;
};

/// Shared while a stream is made to wait for an event, which may be another backend's.
std::shared_mutex& GetStreamWaits() noexcept {
    static std::shared_mutex mutex;
    return mutex;
}

AmdEvent& AsAmdEvent(void* event) noexcept {
    return *static_cast<AmdEvent*>(event);
}

}  // namespace

AmdDriver::~AmdDriver() {
    Destroy(kept_);
}

void AmdDriver::SynchronizeContext() {
    std::list<void*> earlier;
    std::unique_lock lock(mutex_);
    earlier.swap(kept_);
    lock.unlock();
    try {
        HipDriver::SynchronizeContext();
    } catch (...) {
        lock.lock();
        kept_.splice(kept_.begin(), earlier);
        throw;
    }
    Destroy(earlier);
}

void AmdDriver::Register(void* pointer, std::size_t bytes, bool read_only) {
    try {
        // The flag's value asks AMD's runtime for coarse-grained memory.
        HipDriver::Register(pointer, bytes, /*read_only=*/false);
    } catch (const DeviceError& error) {
        if (!read_only) throw;
        throw Unsupported(std::string("AMD's runtime did not pin read-only memory: ") +
                          error.what());
    }
}

PointerFacts AmdDriver::Examine(const void* pointer) {
    PointerFacts facts = HipDriver::Examine(pointer);
    if (facts.space != Space::Device || facts.size == 0) return facts;
    // The runtime tells the extent of one mapped page, and a block may cross many.
    if (const std::optional<AddressRanges::Rest> rest = GetAmdReservations().Find(pointer)) {
        facts.size = static_cast<std::size_t>(static_cast<const std::byte*>(pointer) - facts.base) +
                     rest->bytes;
    }
    return facts;
}

void* AmdDriver::CreateStream(int priority) {
    if (void* const idle = TakeIdleStream(priority)) return idle;
    std::map<void*, int> room{{nullptr, priority}};  // so that nothing can fail afterwards
    auto entry = room.extract(room.begin());
    entry.key() = HipDriver::CreateStream(priority);
    const std::lock_guard lock(mutex_);
    return priorities_.insert(std::move(entry)).position->first;
}

void AmdDriver::DestroyNow(void* stream) {
    {
        const std::lock_guard lock(mutex_);
        priorities_.erase(stream);
    }
    HipDriver::DestroyStream(stream);
}

void AmdDriver::DestroyStream(void* stream) {
    // Only its destruction ends a capture that was abandoned. Where asking or keeping fails,
    // waiting for the stream is better than losing it.
    bool kept = false;
    Succeeds([&] {
        if (IsCapturing(stream)) return;
        const std::lock_guard lock(mutex_);
        kept_.push_back(stream);
        kept = true;
    });
    if (!kept) DestroyNow(stream);
}

void* AmdDriver::TakeIdleStream(int priority) {
    const std::lock_guard lock(mutex_);
    for (std::size_t left = std::min(kept_.size(), kMostKeptTried); left != 0; --left) {
        void* const stream = kept_.front();
        if (priorities_.at(stream) == priority && QueryStream(stream)) {
            kept_.pop_front();
            return stream;
        }
        kept_.splice(kept_.end(), kept_, kept_.begin());
    }
    return nullptr;
}

void AmdDriver::Destroy(const std::list<void*>& streams) noexcept {
    if (streams.empty() || IsProcessHalted()) return;
    // Waits that found an event of these streams pending end first. Later ones find it complete.
    {
        const std::lock_guard drained(GetStreamWaits());
    }
    for (void* const stream : streams) ReleaseQuietly([&] { DestroyNow(stream); });
}

std::shared_ptr<void> AmdDriver::RecordIfRefused(hipError_t result, void* stream) {
    if (result != hipErrorStreamCaptureUnsupported || IsCapturing(stream)) return nullptr;
    std::shared_ptr<void> event =
        Own(CreateEvent(/*timed=*/true), [this](void* dying) { DestroyEvent(dying); });
    RecordEvent(event.get(), stream);
    return event;
}

bool AmdDriver::QueryStream(void* stream) {
    const hipError_t result = Try(GetApi().StreamQuery, Stream(stream));
    const std::shared_ptr<void> event = RecordIfRefused(result, stream);
    if (!event) return IsDone(result, "hipStreamQuery");
    // A new event needs a moment, even on an idle stream.
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
    while (!QueryEvent(event.get())) {
        if (std::chrono::steady_clock::now() > deadline) return false;
        std::this_thread::yield();
    }
    return true;
}

void AmdDriver::FinishStream(void* stream) {
    const hipError_t result = Try(GetApi().StreamSynchronize, Stream(stream));
    if (const std::shared_ptr<void> event = RecordIfRefused(result, stream)) {
        WaitEvent(event.get());
    } else {
        Check(result, "hipStreamSynchronize");
    }
}

bool AmdDriver::AwaitEvent(void* stream, void* event) {
    // An event that is still pending has a live stream, since the stream's destruction waits.
    const std::shared_lock lock(GetStreamWaits());
    if (!AsAmdEvent(event).captured && QueryEvent(event)) return true;
    return HipDriver::AwaitEvent(stream, AsAmdEvent(event).native);
}

void* AmdDriver::CreateEvent(bool /*timed*/) {
    auto event = std::make_unique<AmdEvent>();
    event->native = HipDriver::CreateEvent(/*timed=*/true);
    return event.release();
}

void* AmdDriver::CreateIpcEvent() {
    auto event = std::make_unique<AmdEvent>();
    *event = {HipDriver::CreateIpcEvent(), /*captured=*/false, /*shared=*/true};
    return event.release();
}

IpcHandle AmdDriver::GetIpcHandle(void* event) {
    return HipDriver::GetIpcHandle(AsAmdEvent(event).native);
}

void* AmdDriver::OpenIpcEvent(const IpcHandle& handle) {
    auto event = std::make_unique<AmdEvent>();
    *event = {HipDriver::OpenIpcEvent(handle), /*captured=*/false, /*shared=*/true};
    return event.release();
}

void AmdDriver::DestroyEvent(void* event) {
    const std::unique_ptr<AmdEvent> dying(&AsAmdEvent(event));
    // At the end of a capture ROCm 5 writes to each event that was recorded in it, even a destroyed
    // one, and it does not tell us when that is.
    if (dying->captured && !IsAtLeast(6, 0)) return;
    HipDriver::DestroyEvent(dying->native);
}

void AmdDriver::RecordEvent(void* event, void* stream) {
    // ROCm 6.0 and 6.3 show an IPC event as complete from the moment that it is recorded.
    if (AsAmdEvent(event).shared && IsAtLeast(6, 0) && !IsAtLeast(7, 0)) FinishStream(stream);
    HipDriver::RecordEvent(AsAmdEvent(event).native, stream);
    AsAmdEvent(event).captured =
        CastBits<std::uintptr_t>(stream) > kLegacyStream && IsCapturing(stream);
}

bool AmdDriver::QueryEvent(void* event) {
    if (AsAmdEvent(event).captured) {
        throw DeviceError(
            "an event that was recorded in a graph capture cannot be queried or waited for",
            hipErrorCapturedEvent);
    }
    if (AsAmdEvent(event).shared) return HipDriver::QueryEvent(AsAmdEvent(event).native);
    auto* const native = Event(AsAmdEvent(event).native);
    float milliseconds = 0;
    return IsDone(Try(GetApi().EventElapsedTime, &milliseconds, native, native),
                  "hipEventElapsedTime");
}

void AmdDriver::WaitEvent(void* event) {
    for (Backoff backoff; !QueryEvent(event);) backoff.Pause();
}

float AmdDriver::GetMilliseconds(void* start, void* end) {
    return HipDriver::GetMilliseconds(AsAmdEvent(start).native, AsAmdEvent(end).native);
}

bool AmdDriver::CopyRows(const Rows& rows, void* stream) {
    // ROCm 6.0 adds the offset of a pointer in pinned or managed memory twice, and so copies other
    // bytes. 5.2 and 6.3 are right, and what lies between them is not trusted.
    if (IsAtLeast(5, 3) && !IsAtLeast(6, 3)) {
        for (const void* const end : {static_cast<const void*>(rows.dst), rows.src}) {
            const Space space = Examine(end).space;
            if (space == Space::Pinned || space == Space::Managed) return false;
        }
    }
    return HipDriver::CopyRows(rows, stream);
}

void AmdDriver::Fill(void* dst, std::size_t count, std::uint32_t pattern, std::size_t pattern_bytes,
                     void* stream) {
    // ROCm 5 fills up to the next multiple of 8 first. If the fill ends before that, the size of
    // the rest wraps around, and it writes over all that follows. So those bytes are copied, from
    // memory that outlives any graph.
    const std::size_t bytes = count * pattern_bytes;
    const std::size_t into_word = CastBits<std::uintptr_t>(dst) % 8;
    if (IsAtLeast(6, 0) || into_word == 0 || into_word + bytes >= 8) {
        HipDriver::Fill(dst, count, pattern, pattern_bytes, stream);
        return;
    }
    static constexpr auto kValues = [] {
        std::array<std::uint8_t, 256> values{};
        for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<std::uint8_t>(i);
        return values;
    }();
    for (std::size_t i = 0; i < bytes; ++i) {
        const std::size_t value = (pattern >> (8 * (i % pattern_bytes))) % kValues.size();
        Copy(static_cast<std::byte*>(dst) + i, &kValues[value], 1, stream);
    }
}

}  // namespace drv_gpu_lib::detail
