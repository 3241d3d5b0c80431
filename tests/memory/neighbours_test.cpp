// Several managers on one device.

#include "tests/support/device_test.hpp"
#include "tests/support/scripted_backend.hpp"

namespace drv_gpu_lib::test {
namespace {

TEST(Neighbours, GiveBackTheirIdleMemoryBeforeAnyAllocationFails) {
    Script script;
    ScriptedBackend first(script);
    ScriptedBackend second(script);
    MemoryManager idle(&first);
    MemoryManager needy(&second);
    const std::size_t most = script.capacity / 4 * 3;
    const std::vector<std::function<void()>> doors = {
        [&] { needy.Free(needy.Allocate(most)); },
        [&] { static_cast<void>(needy.AllocateBuffer(most)); },
        [&] { static_cast<void>(GPUBuffer(&second, most)); },
        [&] { second.Free(second.Allocate(most)); },
        [&] { static_cast<void>(second.AllocateMemory({most})); },
        [&] { needy.Reserve(most); }};
    for (const auto& allocate : doors) {
        script.busy = true;
        idle.Free(idle.Allocate(most));
        EXPECT_NO_THROW(allocate());
        EXPECT_EQ(idle.GetReservedMemory(), 0U);
        needy.Trim();
    }
}

TEST(Neighbours, KeepTheirMemoryWhenOnlyABudgetOrAnotherDeviceIsFull) {
    Script script;
    Script elsewhere;
    ScriptedBackend backend(script);
    ScriptedBackend other_device(elsewhere);
    MemoryManager idle(&backend);
    idle.Free(idle.Allocate(40 * kMiB));
    MemoryManager limited(&backend);
    limited.SetBudget(8 * kMiB);
    const auto held = limited.AllocateBuffer(6 * kMiB);
    EXPECT_THROW(static_cast<void>(limited.Allocate(6 * kMiB)), OutOfMemory);
    EXPECT_THROW(GPUBuffer(&other_device, 2 * elsewhere.capacity), OutOfMemory);
    EXPECT_EQ(idle.GetReservedMemory(), 40 * kMiB);
}

TEST(Neighbours, AreNamedWhenTheyHoldTheRest) {
    Script script;
    ScriptedBackend backend(script);
    MemoryManager holder(&backend);
    MemoryManager needy(&backend);
    const auto weights = [&] {
        const ScopedTag tag("weights");
        return holder.AllocateBuffer(40 * kMiB);
    }();
    for (const std::string& message :
         {MessageOf<OutOfMemory>([&] { static_cast<void>(needy.Allocate(40 * kMiB)); }),
          MessageOf<OutOfMemory>([&] { GPUBuffer(&backend, 40 * kMiB); })}) {
        EXPECT_THAT(message, HasSubstr("manager on custom device 0 (script) holds 40 MiB"));
        EXPECT_THAT(message, HasSubstr("'weights' 40 MiB"));
    }
}

}  // namespace
}  // namespace drv_gpu_lib::test
