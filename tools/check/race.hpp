#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "tools/check/check.hpp"
#include "tools/check/sample.hpp"

namespace drv_gpu_lib::check {

/// One trial of an order rule. A write is held back behind ballast on one stream, and whatever the
/// rule puts after it must see its bytes. Copies of raw pointers stand in for kernels: the library
/// does not order those by itself.
class Race {
public:
    static constexpr std::size_t kBytes = 2 * kMiB;

    /// `length` is that of Ballast::Enqueue.
    Race(const Subject& subject, unsigned length);
    Race(const Race&) = delete;
    Race& operator=(const Race&) = delete;
    ~Race();

    /// A buffer of `kBytes` other bytes, with no work pending.
    [[nodiscard]] std::shared_ptr<IMemoryBuffer> MakeBuffer(const AllocationOptions& options = {});
    [[nodiscard]] DevicePointer Raw(void* pointer) const { return {backend, pointer}; }

    /// Makes the work that is enqueued next on `stream` late.
    void Delay(StreamRef stream);
    /// Delay, and a copy of `late` to `dst`.
    Event WriteLate(const Destination& dst, StreamRef stream);
    /// Delay, and a copy of `src` to `result`.
    void ReadLate(const Source& src, StreamRef stream);

    /// Call it where the rule is put to the test. The trial counts if the delay is not over then.
    void NotePending();
    [[nodiscard]] bool WasPending() const { return was_pending_; }
    /// Call it after something that must not wait for the delay, with NotePending before that.
    void NoteReturn();
    [[nodiscard]] bool HasWaited() const { return has_waited_; }

    /// Throws unless the delay is over.
    void ExpectWaited() const;
    /// Reads `src` on `stream`, calls NotePending, and expects the bytes of `late`.
    void ExpectLateOn(StreamRef stream, const Source& src);
    /// Waits for everything, and expects `src` to hold `bytes`.
    void ExpectInTheEnd(const Source& src, const Bytes& bytes);

    IBackend& backend;
    const Stream first;
    const Stream second;
    MemoryManager memory;
    // Device memory: the bytes of the late write, those of a write that competes with it, and room
    // for what a read finds.
    Sample late;
    Sample rival;
    Sample result;

private:
    const Ballast& ballast_;
    unsigned length_;
    Event delay_;
    bool was_pending_ = false;
    bool has_waited_ = false;
};

/// Who could get ahead of the late work if a rule were broken.
enum class Rival : std::uint8_t { Host, Stream };

/// Runs `trial`, with a longer delay each time, until it counts. Throws NotApplicable if its data
/// was right but could not have been wrong.
void RunRace(Subject& subject, Rival rival, const std::function<void(Race&)>& trial);

}  // namespace drv_gpu_lib::check
