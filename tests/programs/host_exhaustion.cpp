// Fails the first, second, ... nth host allocation while a MemoryManager is in use: that one alone,
// and then that one and all after it.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <new>
#include <optional>
#include <utility>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"
#include "tests/support/fake_drivers.hpp"

namespace {

using namespace drv_gpu_lib;

struct Plan {
    std::size_t skip = 0;
    std::size_t count = 0;
    bool struck = false;
};

thread_local Plan plan;
std::atomic<std::ptrdiff_t> live_blocks{0};

void* Obtain(std::size_t bytes, std::size_t alignment) noexcept {
    const bool counts = !test::fake::Gpu::IsInCall();
    if (counts && plan.skip != 0) {
        --plan.skip;
    } else if (counts && plan.count != 0) {
        --plan.count;
        plan.struck = true;
        return nullptr;
    }
    void* pointer = nullptr;
    if (posix_memalign(&pointer, std::max(alignment, alignof(std::max_align_t)),
                       std::max<std::size_t>(bytes, 1)) != 0) {
        return nullptr;
    }
    if (counts) ++live_blocks;
    return pointer;
}

void* ObtainOrThrow(std::size_t bytes, std::size_t alignment) {
    void* const pointer = Obtain(bytes, alignment);
    if (pointer == nullptr) throw std::bad_alloc();
    return pointer;
}

void GiveBack(void* pointer) noexcept {
    if (pointer != nullptr && !test::fake::Gpu::IsInCall()) --live_blocks;
    std::free(pointer);
}

struct Setup {
    const char* name;
    bool virtual_memory;
    bool pooling;
    bool checking;
    /// Null for the CPU backend.
    const test::fake::Driver* driver;
};

constexpr std::size_t kWitnessBytes = 1000;
constexpr std::uint8_t kWitnessByte = 0x5A;

/// Holds nothing afterwards, whether it returns or throws.
void UsePool(MemoryManager& memory, const Setup& setup) {
    // The checker paints every byte, which would take most of the time.
    const std::size_t unit = setup.checking ? kKiB : kMiB;
    const Stream stream(memory.GetBackend());
    const auto free = [&](void* pointer) { memory.Free(pointer); };
    using Raw = std::unique_ptr<void, decltype(free)>;
    const Raw small(memory.Allocate(100), free);
    const Raw aligned(memory.Allocate(5000, {MemoryType::Device, stream, 0, 4 * kKiB}), free);
    {
        const ScopedTag tag("a tag too long to be stored in place");
        const auto large = memory.AllocateBuffer(3 * unit);
        FillAsync(*large, kKiB, 1, stream);
        const auto shared = memory.AllocateBuffer(kKiB, MemoryType::Shared);
        CopyAsync(*shared, *large, kKiB, stream);
    }
    const Raw dedicated(memory.Allocate(kKiB, MemoryFlags::Dedicated | MemoryFlags::Zeroed), free);
    const auto moved = memory.AllocateBuffer(2 * unit, stream);
    static_cast<void>(memory.GetStatistics());
    memory.Trim();
    memory.Synchronize();
    FillAsync(*moved, kKiB, 1, stream);
    FillAsync(DevicePointer{memory.GetBackend(), dedicated.get()}, kKiB, 1);
}

/// Gives what went wrong, or null.
const char* RunTrial(const Setup& setup, const Plan& faults, bool& struck) {
    MemoryOptions options;
    options.virtual_memory = setup.virtual_memory;
    options.pooling = setup.pooling;
    options.checking = setup.checking;
    std::optional<DrvGPU> gpu(
        std::in_place,
        setup.driver != nullptr ? setup.driver->open(0, nullptr) : CreateBackend(BackendType::CPU),
        options);
    MemoryManager& memory = gpu->GetMemoryManager();
    auto witness = memory.AllocateBuffer(kWitnessBytes);
    Fill(*witness, kWitnessBytes, kWitnessByte);

    plan = faults;
    try {
        UsePool(memory, setup);
    } catch (const std::bad_alloc&) {
        if (!plan.struck) return "bad_alloc without a cause";
    }
    const Plan rest = std::exchange(plan, {});
    struck = rest.struck;
    if (memory.GetAllocationCount() != 1 || memory.GetCurrentMemoryUsage() != kWitnessBytes) {
        return "the counters are wrong";
    }
    if (!struck) {  // The fault is still to come, so it meets the destructors.
        plan = rest;
        witness.reset();
        gpu.reset();
        struck = std::exchange(plan, {}).struck;
        return nullptr;
    }
    UsePool(memory, setup);
    std::vector<std::uint8_t> bytes(kWitnessBytes);
    Copy(bytes.data(), *witness, kWitnessBytes);
    if (bytes != std::vector(kWitnessBytes, kWitnessByte)) {
        return "another buffer was overwritten";
    }
    witness.reset();
    memory.Synchronize();
    memory.Trim();
    return memory.GetReservedMemory() == 0 ? nullptr : "memory stays reserved";
}

/// Gives the number of trials that went wrong.
int Sweep(const Setup& setup, std::size_t count) {
    bool struck = false;
    // These make what the process keeps for good: among that, all the records that a trial needs.
    RunTrial(setup, {}, struck);
    std::array<void*, 64> records{};
    for (void*& record : records) record = detail::TakeRecord();
    for (void* const record : records) detail::ReturnRecord(record);
    int wrong = 0;
    for (std::size_t skip = 0;; ++skip) {
        const std::ptrdiff_t blocks = live_blocks;
        const char* problem = RunTrial(setup, {skip, count}, struck);
        if (setup.driver != nullptr) {
            const std::ptrdiff_t now = live_blocks;
            if (!setup.driver->gpu.TakeViolations().empty()) problem = "a driver's rule was broken";
            live_blocks = now;  // The violations were the driver's memory.
            if (setup.driver->gpu.CountHandles() != 0) problem = "a handle leaked";
        }
        if (problem == nullptr && live_blocks != blocks) problem = "host memory leaked";
        if (problem == nullptr && !struck && skip == 0) problem = "operator new is not ours";
        if (problem != nullptr) {
            std::printf("%s, allocation %zu: %s\n", setup.name, skip, problem);
            ++wrong;
        }
        if (struck) continue;
        std::printf("%s, %s: %zu fault points\n", setup.name, count == 1 ? "once" : "for good",
                    skip);
        return wrong;
    }
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the library's are reserved.
void* operator new(std::size_t bytes) {
    return ObtainOrThrow(bytes, 1);
}
void* operator new(std::size_t bytes, std::align_val_t alignment) {
    return ObtainOrThrow(bytes, static_cast<std::size_t>(alignment));
}
void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
    return Obtain(bytes, 1);
}
void* operator new(std::size_t bytes, std::align_val_t alignment,
                   const std::nothrow_t& /*tag*/) noexcept {
    return Obtain(bytes, static_cast<std::size_t>(alignment));
}
void operator delete(void* pointer) noexcept {
    GiveBack(pointer);
}
void operator delete(void* pointer, std::size_t /*bytes*/) noexcept {
    GiveBack(pointer);
}
void operator delete(void* pointer, std::align_val_t /*alignment*/) noexcept {
    GiveBack(pointer);
}
void operator delete(void* pointer, std::size_t /*bytes*/,
                     std::align_val_t /*alignment*/) noexcept {
    GiveBack(pointer);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

int main() {
    SetErrorHandler([](std::string_view /*message*/) {});
    int wrong = 0;
    const test::fake::Driver* const cuda = test::fake::FindCuda();
    if (cuda == nullptr) std::puts("no CUDA headers: only the CPU backend is tried");
    std::vector<const test::fake::Driver*> drivers{nullptr};
    if (cuda != nullptr) {
        cuda->gpu.Configure({true, true, 6, /*unlucky_polls=*/1});
        drivers.push_back(cuda);
    }
    for (const test::fake::Driver* const driver : drivers) {
        std::puts(driver == nullptr ? "CPU" : "FakeCUDA");
        for (const Setup& setup : {Setup{"virtual memory", true, true, false, driver},
                                   Setup{"slabs", false, true, false, driver},
                                   Setup{"no pooling", true, false, false, driver},
                                   Setup{"checking", true, true, true, driver}}) {
            wrong += Sweep(setup, 1) + Sweep(setup, kUnlimited);
        }
    }
    return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
