#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>

#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

class Forks : public DeviceTest {};
DRVGPU_RUN_ON_ALL(Forks);

TEST_P(Forks, AForkedChildGetsErrorsAndLeavesTheDriverAlone) {
    auto buffer = Memory().AllocateBuffer(64);
    const Bytes data = MakeBytes(64);
    Copy(*buffer, data.data(), data.size());
    bool deleted = false;
    auto adapter = std::make_unique<ExternalPointerAdapter>(
        &Backend(), &deleted, 1,
        ExternalOptions{{}, {}, false, [](void* flag) { *static_cast<bool*>(flag) = true; }});
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) {
        close(STDERR_FILENO);
        const bool refused = !buffer->CopyFromHost(data.data(), 1) &&
                             !detail::Succeeds([&] { static_cast<void>(Memory().Allocate(64)); }) &&
                             !detail::Succeeds([&] { Backend().Synchronize(); });
        buffer.reset();
        adapter.reset();
        _exit(refused && !deleted ? 0 : 1);
    }
    int status = -1;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    EXPECT_EQ(status, 0);
    EXPECT_TRUE(SameBytes(ReadBytes(*buffer), data));
    adapter.reset();
    Backend().Synchronize();
    EXPECT_TRUE(deleted);
}

/// Runs `check` in a forked child, and gives its status.
int RunInChild(const std::function<bool()>& check) {
    const pid_t child = fork();
    if (child == 0) _exit(check() ? 0 : 1);
    int status = -1;
    EXPECT_EQ(waitpid(child, &status, 0), child);
    return status;
}

TEST_P(Forks, AChildReadsPinnedMemoryIfThatWasAskedFor) {
    if (Backend().GetType() == BackendType::OPENCL) GTEST_SKIP() << "the driver decides";
    MemoryOptions options;
    options.pinned_in_children = true;
    Configure(options);
    for (const std::size_t bytes : {8 * kMiB, 64 * kMiB}) {
        const auto buffer = Memory().AllocateBuffer(bytes, MemoryType::Shared);
        char* const last = buffer->Data<char>() + bytes - 1;
        *last = 7;
        EXPECT_EQ(RunInChild([&] { return *last == 7; }), 0);
    }
}

TEST_P(Forks, AChildUnmapsNothing) {
    constexpr std::size_t kBytes = 4 * kMiB;
    for (const MemoryType type : {MemoryType::Host, MemoryType::Shared}) {
        std::optional<DrvGPU> gpu(OpenTarget(GetParam()));
        auto buffer = gpu->GetMemoryManager().AllocateBuffer(kBytes, type);
        Allocation unpooled = gpu->GetBackend().AllocateMemory({kBytes, type});
        const std::array<void*, 2> ranges = {buffer->Data(), unpooled.block.pointer};
        const int status = RunInChild([&] {
            // Where a range was not inherited, the child now has something of its own.
            const auto page = [](void* at) {
                return reinterpret_cast<std::uintptr_t>(at) & ~4095UL;
            };
            for (void* const range : ranges) {
                static_cast<void>(mmap(range, kBytes, PROT_READ,
                                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0));
            }
            buffer.reset();
            unpooled = {};
            gpu.reset();
            return std::all_of(ranges.begin(), ranges.end(), [&](void* range) {
                return msync(reinterpret_cast<void*>(page(range)), 1, MS_ASYNC) == 0;
            });
        });
        EXPECT_EQ(status, 0) << ToString(type);
    }
}

TEST(Fork, AChildDestroysNothingThatAnotherThreadMayHaveBeenChanging) {
    std::optional<DrvGPU> gpu(CreateBackend(BackendType::CPU));
    const std::weak_ptr<IBackend> backend = gpu->GetBackend().weak_from_this();
    std::optional<Stream> stream(gpu->GetBackend());
    std::optional<Arena> arena(gpu->GetMemoryManager());
    auto buffer = gpu->GetMemoryManager().AllocateBuffer(64, *stream);
    void* const block = gpu->GetMemoryManager().Allocate(64, MemoryFlags::Dedicated);
    const int status = RunInChild([&] {
        buffer.reset();
        arena.reset();
        stream.reset();
        gpu.reset();
        return !backend.expired();
    });
    EXPECT_EQ(status, 0);
    gpu->GetMemoryManager().Free(block);
}

TEST(Process, AnErrorInsideTheHandlerDoesNotCallItAgain) {
    const DrvGPU gpu(CreateBackend(BackendType::CPU));
    int calls = 0;
    const ErrorHandler before = SetErrorHandler([&](std::string_view /*message*/) {
        if (++calls < 5) gpu.GetMemoryManager().Free(&calls);
    });
    gpu.GetMemoryManager().Free(&calls);
    gpu.GetMemoryManager().Free(&calls);
    SetErrorHandler(before);
    EXPECT_EQ(calls, 2);
}

TEST(Process, ABadVariableOfCopiesFailsInInitialize) {
    for (const char* const name :
         {"DRVGPU_STAGING", "DRVGPU_STAGING_THRESHOLD", "DRVGPU_COPY_THREADS"}) {
        const ScopedVariable bad(name, "plenty");
        DrvGPU gpu(BackendType::CPU, 0);
        EXPECT_THAT(MessageOf<InvalidArgument>([&] { gpu.Initialize(); }), HasSubstr(name));
        EXPECT_FALSE(gpu.IsInitialized());
    }
}

std::size_t MeasureAddresses() {
    std::size_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    return pages * static_cast<std::size_t>(getpagesize());
}

TEST(Process, UnderALimitOnAddressesThePoolTakesWhatItNeedsAndTrimGivesThatBack) {
    const DrvGPU gpu(CreateBackend(BackendType::CPU));
    MemoryManager& memory = gpu.GetMemoryManager();
    rlimit limit{};
    ASSERT_EQ(getrlimit(RLIMIT_AS, &limit), 0);
    const std::size_t before = MeasureAddresses();
    const rlimit lower{std::min(before + (4 * kGiB), limit.rlim_max), limit.rlim_max};
    ASSERT_EQ(setrlimit(RLIMIT_AS, &lower), 0);

    std::vector<void*> blocks{memory.Allocate(4 * kKiB)};
    EXPECT_LT(MeasureAddresses(), before + (32 * kMiB));
    for (int i = 0; i < 100; ++i) blocks.push_back(memory.Allocate(10 * kMiB));
    EXPECT_LT(MeasureAddresses(), before + (1500 * kMiB));
    for (void* const block : blocks) memory.Free(block);
    memory.Trim();
    EXPECT_LT(MeasureAddresses(), before + (32 * kMiB));
    for (std::size_t size = kMiB; size <= 100 * kMiB; size += kMiB)
        memory.Free(memory.Allocate(size));
    EXPECT_LT(memory.GetReservedMemory(), 150 * kMiB);
    EXPECT_LT(MeasureAddresses(), before + (200 * kMiB));

    memory.Trim();
    memory.Reserve(256 * kMiB);
    const auto small = memory.AllocateBuffer(10 * kMiB);
    memory.Free(memory.Allocate(250 * kMiB));
    EXPECT_GE(memory.GetReservedMemory(), 506 * kMiB) << "what Reserve took stays";
    EXPECT_EQ(setrlimit(RLIMIT_AS, &limit), 0);
}

}  // namespace
}  // namespace drv_gpu_lib::test
