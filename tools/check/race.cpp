#include "tools/check/race.hpp"

#include "tools/check/ballast.hpp"

namespace drv_gpu_lib::check {

Race::Race(const Subject& subject, unsigned length)
    : backend(*subject.backend),
      first(backend),
      second(backend),
      memory(&backend, GetCheckMemoryOptions()),
      late(memory, kBytes),
      rival(memory, kBytes),
      result(memory, kBytes),
      ballast_(*subject.ballast),
      length_(length) {}

/// After a fault, copies of raw pointers may still be using the samples.
Race::~Race() {
    detail::Attempt("ending a trial", [&] { backend.Synchronize(); });
}

std::shared_ptr<IMemoryBuffer> Race::MakeBuffer(const AllocationOptions& options) {
    RequireMemory(backend, options.type);
    std::shared_ptr<IMemoryBuffer> buffer = memory.AllocateBuffer(kBytes, options);
    Copy(*buffer, rival.From(), kBytes);
    return buffer;
}

void Race::Delay(StreamRef stream) {
    delay_ = ballast_.Enqueue(stream, length_);
}

Event Race::WriteLate(const Destination& dst, StreamRef stream) {
    Delay(stream);
    return CopyAsync(dst, Raw(late.GetBuffer().Data()), kBytes, stream);
}

void Race::ReadLate(const Source& src, StreamRef stream) {
    Delay(stream);
    CopyAsync(Raw(result.GetBuffer().Data()), src, kBytes, stream);
}

void Race::NotePending() {
    was_pending_ = !delay_.IsReady() || was_pending_;
}

void Race::NoteReturn() {
    has_waited_ = delay_.IsReady();
}

void Race::ExpectWaited() const {
    Expect(delay_.IsReady(), "the call returned while the work before it was pending");
}

void Race::ExpectLateOn(StreamRef stream, const Source& src) {
    CopyAsync(Raw(result.GetBuffer().Data()), src, kBytes, stream);
    NotePending();
    ExpectInTheEnd(result.From(), late.GetExpected());
}

void Race::ExpectInTheEnd(const Source& src, const Bytes& bytes) {
    backend.Synchronize();
    ExpectContents(src, bytes, "after the work had ended");
}

void RunRace(Subject& subject, Rival rival, const std::function<void(Race&)>& trial) {
    if (!subject.ballast) subject.ballast = std::make_shared<Ballast>(*subject.backend);
    const Ballast& ballast = *subject.ballast;
    // A busy host can miss the end of a short delay, which looks like a wait for it. So only the
    // longest delay can show that a call waits.
    bool waited = false;
    for (const unsigned length : {1U, 4U, 16U, 48U}) {
        Race race(subject, length);
        trial(race);
        if (!ballast.StaysPending())
            throw NotApplicable("the data was right, but this device leaves no work pending");
        waited = race.WasPending() && race.HasWaited();
        if (!race.WasPending() || waited) continue;
        if (rival == Rival::Stream && !ballast.CanBeOvertaken())
            throw NotApplicable("the data was right, but no stream overtakes another here");
        return;
    }
    Expect(!waited, "the call waited for the device");
    throw NotApplicable("the data was right, but the work ended too early to show its order");
}

}  // namespace drv_gpu_lib::check
