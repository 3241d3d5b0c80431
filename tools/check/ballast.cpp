#include "tools/check/ballast.hpp"

#include <algorithm>
#include <chrono>

#include "tools/check/check.hpp"

namespace drv_gpu_lib::check {
namespace {

/// An upload of this size takes far longer than the call that enqueues it, on any link.
constexpr std::size_t kUploadBytes = 16 * kMiB;

}  // namespace

Ballast::Ballast(IBackend& backend)
    : memory_(&backend, GetCheckMemoryOptions()),
      host_(memory_.AllocateBuffer(kUploadBytes, {MemoryType::Shared, {}, MemoryFlags::Zeroed})),
      device_(memory_.AllocateBuffer(kUploadBytes)) {
    memory_.Synchronize();
    const Stream stream(backend);
    Calibrate(stream);
    for (const unsigned length : {1U, 2U, 4U, 8U}) {
        if (!can_be_overtaken_) TryToOvertake(stream, length);
    }
    if (!stays_pending_) uploads_ = 1;
}

Event Ballast::Enqueue(StreamRef stream, unsigned length) const {
    // Raw pointers, so that the buffers are not taken for the stream and do not keep it alive.
    const DevicePointer dst{memory_.GetBackend(), device_->Data()};
    const DevicePointer src{memory_.GetBackend(), host_->Data()};
    Event last;
    for (unsigned i = 0; i < length * uploads_; ++i)
        last = CopyAsync(dst, src, kUploadBytes, stream);
    return last;
}

void Ballast::Calibrate(const Stream& stream) {
    using Clock = std::chrono::steady_clock;
    auto quickest = Clock::duration::max();
    for (int i = 0; i < 4; ++i) {
        const Clock::time_point start = Clock::now();
        Enqueue(stream, 1).Wait();
        stream.Synchronize();
        quickest = std::clamp(Clock::now() - start, Clock::duration(1), quickest);
    }
    const Clock::rep uploads = std::chrono::milliseconds(20) / quickest;
    uploads_ = static_cast<unsigned>(std::clamp<Clock::rep>(uploads, 3, 128));
}

void Ballast::TryToOvertake(const Stream& stream, unsigned length) {
    const Stream other(memory_.GetBackend());
    const auto buffer =
        memory_.AllocateBuffer(kMiB, {MemoryType::Device, other, MemoryFlags::Zeroed});
    other.Synchronize();
    const Event busy = Enqueue(stream, length);
    stays_pending_ = !busy.IsReady() || stays_pending_;
    CopyAsync(*buffer, {*buffer, kMiB / 2}, kMiB / 2, other).Wait();
    can_be_overtaken_ = !busy.IsReady();
    stream.Synchronize();
}

}  // namespace drv_gpu_lib::check
