// What one thread may do while another is in the middle of a driver call.

#include <chrono>
#include <future>
#include <optional>

#include "tests/support/device_test.hpp"
#include "tests/support/scripted_backend.hpp"

namespace drv_gpu_lib::test {
namespace {

class Races : public ::testing::Test {
protected:
    /// Starts `action` on another thread inside the next `call`, which goes on when that is done or
    /// `patience` is over.
    void Interrupt(const char* call, std::function<void()> action,
                   std::chrono::milliseconds patience = std::chrono::seconds(10)) {
        script.During(call, [this, patience, action = std::move(action)] {
            other = std::async(std::launch::async, action);
            done_in_time = other.wait_for(patience) == std::future_status::ready;
        });
    }

    // NOLINTBEGIN(misc-non-private-member-variables-in-classes): the tests work on these.
    Script script;
    ScriptedBackend backend{script};
    std::future<void> other;
    bool done_in_time = false;
    // NOLINTEND(misc-non-private-member-variables-in-classes)
};

TEST_F(Races, MemoryThatAnotherThreadIsPollingOrReleasingStillServesAnAllocation) {
    for (const std::string call : {"IEvent::Query", "release"}) {
        const MemoryManager memory(&backend);
        std::optional<GPUBuffer> dropped(std::in_place, &backend, script.capacity);
        FillAsync(*dropped, 4, 0U);
        script.busy = true;
        dropped.reset();
        script.busy = call != "release";
        Interrupt(
            call.c_str(), [&] { static_cast<void>(GPUBuffer(&backend, script.capacity)); },
            std::chrono::milliseconds(50));
        EXPECT_EQ(memory.GetAllocationCount(), 0U);
        EXPECT_NO_THROW(other.get()) << call;
    }
}

TEST_F(Races, AManagerDoesNotGoWhileANeighbourIsTakingItsMemory) {
    std::optional<ScriptedBackend> second(std::in_place, script);
    std::optional<MemoryManager> idle(std::in_place, &*second);
    idle->Free(idle->Allocate(script.capacity));
    const auto destroy = [&] {
        idle.reset();
        second.reset();
    };
    Interrupt("release", destroy, std::chrono::milliseconds(100));
    static_cast<void>(GPUBuffer(&backend, script.capacity));
    other.get();
    EXPECT_FALSE(done_in_time);
}

TEST_F(Races, FinishedReleasesOfAnotherContextGoAtSynchronize) {
    Script elsewhere;
    ScriptedBackend other_device(elsewhere);
    elsewhere.busy = true;
    {
        GPUBuffer dropped(&other_device, kMiB);
        FillAsync(dropped, 4, 0U);
    }
    EXPECT_EQ(elsewhere.used, kMiB);
    elsewhere.busy = false;
    backend.Synchronize();
    EXPECT_EQ(elsewhere.used, 0U);
}

TEST_F(Races, ADeleterMayDropTheStreamThatABlockingCopyIsAboutToUse) {
    MemoryManager memory(&backend);
    auto stream = std::make_shared<Stream>(backend);
    const std::weak_ptr<Stream> watched = stream;
    const auto buffer = memory.AllocateBuffer(kMiB, *stream);
    script.busy = true;
    {
        ExternalOptions options;
        options.deleter = [kept = std::move(stream)](void* /*pointer*/) {};
        const ExternalPointerAdapter adapter(&backend, &done_in_time, 1, options);
    }
    script.busy = false;
    EXPECT_FALSE(watched.expired());
    Copy({*buffer, 1}, *buffer, kMiB - 1);
    EXPECT_TRUE(watched.expired());
}

TEST_F(Races, ABorrowedHandleIsNotUsedOnceItsStreamHasGone) {
    MemoryManager memory(&backend);
    const std::vector<std::function<void(IMemoryBuffer&)>> uses = {
        [](IMemoryBuffer& buffer) { buffer.Wait(); },
        [](IMemoryBuffer& buffer) { EXPECT_TRUE(buffer.IsReady()); },
        [&](IMemoryBuffer& buffer) { EXPECT_TRUE(buffer.CopyFromHost(&done_in_time, 1)); }};
    for (const auto& use : uses) {
        std::optional<Stream> stream = Stream::Borrow(backend, &stream, kLasting);
        const auto buffer = memory.AllocateBuffer(64, *stream);
        const auto destroy = [&] {
            stream.reset();
            script.destroyed_handle = &stream;
        };
        Interrupt("IQueue::IsCapturing", destroy, std::chrono::milliseconds(50));
        use(*buffer);
        other.get();
        EXPECT_NO_THROW(buffer->Wait());
        EXPECT_EQ(script.uses_after_destruction.exchange(0), 0);
        script.destroyed_handle = nullptr;
    }
}

TEST_F(Races, AStreamGoesAtOnceWhileAnotherThreadWaitsForItsBuffer) {
    MemoryManager memory(&backend);
    std::optional<Stream> stream = Stream::Borrow(backend, &stream, kLasting);
    const auto buffer = memory.AllocateBuffer(64, *stream);
    script.busy = true;
    Interrupt("IEvent::Wait", [&] { stream.reset(); });
    buffer->Wait();
    EXPECT_TRUE(done_in_time);
}

TEST_F(Races, ThePoolServesOthersWhileAnAllocationWaitsForTheDevice) {
    MemoryOptions options;
    options.budget[MemoryType::Device] = 4 * kMiB;
    MemoryManager memory(&backend, options);
    const Stream first(backend);
    const Stream second(backend);
    std::vector<std::shared_ptr<IMemoryBuffer>> all(64);
    for (auto& buffer : all) buffer = memory.AllocateBuffer(64 * kKiB, first);
    script.busy = true;
    all.pop_back();
    Interrupt("IEvent::Wait", [&] { static_cast<void>(memory.GetSnapshot()); });
    memory.Free(memory.Allocate(64 * kKiB, second));
    EXPECT_TRUE(done_in_time);
    other.get();
}

}  // namespace
}  // namespace drv_gpu_lib::test
