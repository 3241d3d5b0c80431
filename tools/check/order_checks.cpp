#include <cstring>
#include <optional>
#include <thread>

#include "tools/check/race.hpp"

// One trial for each rule of docs/order-and-lifetime.md that can be seen through our own API.

namespace drv_gpu_lib::check {
namespace {

constexpr std::size_t kBytes = Race::kBytes;

/// A poll that never comes true ends in the command's timeout.
template <typename IsDone>
void PollUntil(IsDone is_done) {
    while (!is_done()) std::this_thread::yield();
}

void WithinAStream(Race& race) {
    const auto buffer = race.MakeBuffer();
    race.WriteLate(race.Raw(buffer->Data()), race.first);
    race.ExpectLateOn(race.first, race.Raw(buffer->Data()));
}

void WaitForAnEvent(Race& race) {
    const auto buffer = race.MakeBuffer();
    race.second.WaitFor(race.WriteLate(race.Raw(buffer->Data()), race.first));
    race.ExpectLateOn(race.second, race.Raw(buffer->Data()));
}

/// `wait(race, buffer, event)` must block until a write on a stream that took the buffer is done.
template <typename Wait>
auto HostWaits(Wait wait) {
    return [wait](Race& race) {
        const auto buffer = race.MakeBuffer();
        const Event written = race.WriteLate(race.Raw(buffer->Data(race.first)), race.first);
        race.NotePending();
        wait(race, *buffer, written);
        race.ExpectWaited();
        race.ExpectLateOn(race.second, race.Raw(buffer->Data()));
    };
}

void BlockingCopy(Race& race) {
    const auto buffer = race.MakeBuffer();
    race.WriteLate(race.Raw(buffer->Data(race.first)), race.first);
    race.NotePending();
    ExpectContents(*buffer, race.late.GetExpected(), "the copy");
}

void TakeFrom(Race& race, StreamRef own, StreamRef taker) {
    const auto buffer = race.MakeBuffer({MemoryType::Device, own});
    race.WriteLate(race.Raw(buffer->Data()), own);
    race.ExpectLateOn(taker, race.Raw(buffer->Data(taker)));
}

void TakeFromBorrowed(Race& race) {
    const Stream borrowed = Stream::Borrow(race.backend, race.first.GetNative());
    TakeFrom(race, borrowed, race.second);
}

void ReadAfterWrite(Race& race) {
    const auto buffer = race.MakeBuffer();
    race.WriteLate(*buffer, race.first);
    race.ExpectLateOn(race.second, *buffer);
}

void WriteAfterWrite(Race& race) {
    const auto buffer = race.MakeBuffer();
    race.WriteLate(*buffer, race.first);
    FillAsync(*buffer, kBytes, std::uint8_t{7}, race.second);
    race.NotePending();
    race.ExpectInTheEnd(*buffer, Bytes(kBytes, 7));
}

void WriteAfterRead(Race& race) {
    const auto buffer = race.MakeBuffer();
    race.ReadLate(*buffer, race.first);
    CopyAsync(*buffer, race.late.From(), kBytes, race.second);
    race.NotePending();
    race.ExpectInTheEnd(race.result.From(), race.rival.GetExpected());
}

void PageableSource(Race& race) {
    Bytes host = race.late.GetExpected();
    race.Delay(race.first);
    race.NotePending();
    CopyAsync(race.result.To(), host.data(), kBytes, race.first);
    host.assign(kBytes, 0);
    race.ExpectInTheEnd(race.result.From(), race.late.GetExpected());
}

void PageableDestination(Race& race) {
    const auto buffer = race.MakeBuffer();
    Bytes host(kBytes);
    race.WriteLate(race.Raw(buffer->Data()), race.first);
    race.NotePending();
    CopyAsync(host.data(), race.Raw(buffer->Data()), kBytes, race.first);
    const Bytes on_return = host;
    race.first.Synchronize();
    ExpectBytes(on_return.data(), race.late.GetExpected(), "on return");
}

void MapWaits(Race& race) {
    const auto buffer = race.MakeBuffer({MemoryType::Shared});
    race.WriteLate(*buffer, race.first);
    race.NotePending();
    Expect(buffer->Map(), "Map failed: " + GetLastError());
    ExpectBytes(buffer->GetMappedPointer(), race.late.GetExpected(), "the mapped memory");
}

void AccessEndWaits(Race& race) {
    const auto buffer = race.MakeBuffer({MemoryType::Unified});
    {
        const DeviceAccess access(*buffer, race.first);
        race.WriteLate(*buffer, race.first);
        race.NotePending();
    }
    ExpectBytes(buffer->GetMappedPointer(), race.late.GetExpected(), "the mapped memory");
}

void FreeReturns(Race& race) {
    auto buffer = race.MakeBuffer({MemoryType::Device, race.first});
    race.ReadLate(race.Raw(buffer->Data()), race.first);
    race.NotePending();
    buffer.reset();
    race.NoteReturn();
    race.ExpectInTheEnd(race.result.From(), race.rival.GetExpected());
}

/// With room for one block, the next request can get only what was just freed.
MemoryOptions AllowOneBlock(MemoryType type) {
    MemoryOptions options = GetCheckMemoryOptions();
    options.budget[type] = kBytes;
    return options;
}

/// `use_and_free(race, memory)` frees a block with a late write pending. That write must not land
/// on the next owner's bytes.
template <typename UseAndFree>
auto ReusedSafely(UseAndFree use_and_free) {
    return [use_and_free](Race& race) {
        MemoryManager memory(&race.backend, AllowOneBlock(MemoryType::Device));
        use_and_free(race, memory);
        race.NotePending();
        const auto next = memory.AllocateBuffer(kBytes, race.second);
        CopyAsync(*next, race.rival.From(), kBytes, race.second);
        race.ExpectInTheEnd(*next, race.rival.GetExpected());
    };
}

void FreeOnOwnStream(Race& race, MemoryManager& memory) {
    void* const block = memory.Allocate(kBytes, race.first);
    race.WriteLate(race.Raw(block), race.first);
    memory.Free(block);
}

void FreeWithNoStream(Race& race, MemoryManager& memory) {
    void* const block = memory.Allocate(kBytes);
    race.WriteLate(race.Raw(block), race.first);
    memory.Free(block);
}

/// On CUDA the fence is the release of a small allocation, which is only said to wait at times.
void FenceWaits(Race& race) {
    race.Delay(race.first);
    race.NotePending();
    detail::DeviceContext::Of(race.backend).FenceDevice();
    race.ExpectWaited();
}

void FreeOnBareHandle(Race& race, MemoryManager& memory) {
    const StreamRef handle = StreamRef::FromNative(race.first.GetNative());
    void* const block = memory.Allocate(kBytes, handle);
    race.WriteLate(race.Raw(block), handle);
    memory.Free(block, handle);
}

void FreeAfterStreams(Race& race, MemoryManager& memory) {
    void* const block = memory.Allocate(kBytes, race.second);
    race.WriteLate(race.Raw(block), race.first);
    memory.FreeAfter(block, {race.second, race.first});
}

void ReleaseTakenBuffer(Race& race, MemoryManager& memory) {
    const auto buffer = memory.AllocateBuffer(kBytes, race.second);
    race.WriteLate(race.Raw(buffer->Data(race.first)), race.first);
}

void ReuseByTheHost(Race& race) {
    MemoryManager memory(&race.backend, AllowOneBlock(MemoryType::Shared));
    auto buffer = memory.AllocateBuffer(kBytes, {MemoryType::Shared, race.first});
    Copy(*buffer, race.late.From(), kBytes);
    race.ReadLate(*buffer, race.first);
    race.NotePending();
    buffer.reset();
    buffer = memory.AllocateBuffer(kBytes, {MemoryType::Shared, race.first});
    std::memset(buffer->GetMappedPointer(), 0, kBytes);
    race.ExpectInTheEnd(race.result.From(), race.late.GetExpected());
}

/// No buffer knows this stream, so nothing puts off the driver's own call to destroy it.
void StreamEndReturns(Race& race) {
    const auto buffer = race.MakeBuffer();
    std::optional<Stream> stream(std::in_place, race.backend);
    race.WriteLate(race.Raw(buffer->Data()), *stream);
    race.NotePending();
    stream.reset();
    race.NoteReturn();
    race.ExpectInTheEnd(*buffer, race.late.GetExpected());
}

void BufferOutlivesStream(Race& race) {
    std::optional<Stream> stream(std::in_place, race.backend);
    const auto buffer = race.MakeBuffer({MemoryType::Device, *stream});
    race.WriteLate(race.Raw(buffer->Data()), *stream);
    race.NotePending();
    stream.reset();
    ExpectContents(*buffer, race.late.GetExpected(), "the buffer");
}

void EventOutlivesStream(Race& race) {
    const auto buffer = race.MakeBuffer();
    std::optional<Stream> stream(std::in_place, race.backend);
    const Event written = race.WriteLate(race.Raw(buffer->Data()), *stream);
    stream.reset();
    race.second.WaitFor(written);
    race.ExpectLateOn(race.second, race.Raw(buffer->Data()));
    written.Wait();
    Expect(written.IsReady(), "the event is not ready after its Wait");
}

void BufferOutlivesManager(Race& race) {
    std::optional<MemoryManager> memory(std::in_place, &race.backend, GetCheckMemoryOptions());
    const auto buffer = memory->AllocateBuffer(kBytes, race.first);
    race.WriteLate(race.Raw(buffer->Data()), race.first);
    race.NotePending();
    memory.reset();
    ExpectContents(*buffer, race.late.GetExpected(), "the buffer");
}

}  // namespace

std::vector<Check> ListOrderChecks() {
    std::vector<Check> checks;
    const auto add = [&](const char* name, Rival rival, const std::function<void(Race&)>& trial) {
        checks.push_back(
            {"order", name, [=](Subject& subject) { RunRace(subject, rival, trial); }});
    };
    const auto add_wait = [&](const char* name, void (*wait)(Race&, IMemoryBuffer&, const Event&)) {
        add(name, Rival::Host, HostWaits(wait));
    };
    add("within a stream", Rival::Host, WithinAStream);
    add("Stream::WaitFor", Rival::Stream, WaitForAnEvent);
    add_wait("Event::Wait", [](auto&, auto&, const Event& event) { event.Wait(); });
    add_wait("Event::IsReady",
             [](auto&, auto&, const Event& event) { PollUntil([&] { return event.IsReady(); }); });
    add_wait("Stream::Synchronize", [](Race& race, auto&, auto&) { race.first.Synchronize(); });
    add_wait("Stream::IsIdle",
             [](Race& race, auto&, auto&) { PollUntil([&] { return race.first.IsIdle(); }); });
    add_wait("the device's Synchronize",
             [](Race& race, auto&, auto&) { race.memory.Synchronize(); });
    add_wait("a buffer's Wait", [](auto&, IMemoryBuffer& buffer, auto&) { buffer.Wait(); });
    add_wait("a buffer's IsReady", [](auto&, IMemoryBuffer& buffer, auto&) {
        PollUntil([&] { return buffer.IsReady(); });
    });
    add("a blocking copy waits", Rival::Stream, BlockingCopy);
    add("taking from a stream", Rival::Stream,
        [](Race& race) { TakeFrom(race, race.first, race.second); });
    add("taking from the default stream", Rival::Stream,
        [](Race& race) { TakeFrom(race, {}, race.second); });
    add("taking from a borrowed stream", Rival::Stream, TakeFromBorrowed);
    add("read after write", Rival::Stream, ReadAfterWrite);
    add("write after write", Rival::Stream, WriteAfterWrite);
    add("write after read", Rival::Stream, WriteAfterRead);
    add("a pageable source is read on return", Rival::Host, PageableSource);
    add("a pageable destination is complete on return", Rival::Host, PageableDestination);
    add("Map waits", Rival::Host, MapWaits);
    add("~DeviceAccess waits", Rival::Host, AccessEndWaits);
    add("a free does not wait", Rival::Host, FreeReturns);
    add("reuse after Free", Rival::Stream, ReusedSafely(FreeOnOwnStream));
    add("the device fence waits for every stream", Rival::Host, FenceWaits);
    add("reuse after Free with no stream", Rival::Stream, ReusedSafely(FreeWithNoStream));
    add("reuse after Free on a bare handle", Rival::Stream, ReusedSafely(FreeOnBareHandle));
    add("reuse after FreeAfter", Rival::Stream, ReusedSafely(FreeAfterStreams));
    add("reuse of a taken buffer", Rival::Stream, ReusedSafely(ReleaseTakenBuffer));
    add("reuse by the host", Rival::Host, ReuseByTheHost);
    add("~Stream does not wait", Rival::Host, StreamEndReturns);
    add("a buffer outlives its stream", Rival::Stream, BufferOutlivesStream);
    add("an event outlives its stream", Rival::Stream, EventOutlivesStream);
    add("a buffer outlives its manager", Rival::Host, BufferOutlivesManager);
    return checks;
}

}  // namespace drv_gpu_lib::check
