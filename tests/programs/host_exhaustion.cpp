// Fails the first, second, ... nth host allocation while a MemoryManager is in use: that one alone,
// and then that one and all after it.

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>
#include <optional>

#include "DrvGPU/drv_gpu.hpp"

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
    if (plan.skip != 0) {
        --plan.skip;
    } else if (plan.count != 0) {
        --plan.count;
        plan.struck = true;
        return nullptr;
    }
    void* pointer = nullptr;
    if (posix_memalign(&pointer, std::max(alignment, alignof(std::max_align_t)),
                       std::max<std::size_t>(bytes, 1)) != 0) {
        return nullptr;
    }
    ++live_blocks;
    return pointer;
}

void* ObtainOrThrow(std::size_t bytes, std::size_t alignment) {
    void* const pointer = Obtain(bytes, alignment);
    if (pointer == nullptr) throw std::bad_alloc();
    return pointer;
}

void GiveBack(void* pointer) noexcept {
    if (pointer != nullptr) --live_blocks;
    std::free(pointer);
}

struct Setup {
    const char* name;
    bool virtual_memory;
    bool pooling;
    bool checking;
};

constexpr std::size_t kWitnessBytes = 1000;
constexpr int kWitnessByte = 0x5A;

/// Holds nothing afterwards, whether it returns or throws.
void UsePool(MemoryManager& memory) {
    const Stream stream(memory.GetBackend());
    const auto free = [&](void* pointer) { memory.Free(pointer); };
    using Raw = std::unique_ptr<void, decltype(free)>;
    const Raw small(memory.Allocate(100), free);
    const Raw aligned(memory.Allocate(5000, {MemoryType::Device, stream, 0, 4 * kKiB}), free);
    {
        const ScopedTag tag("a tag too long to be stored in place");
        const auto large = memory.AllocateBuffer(3 * kMiB);
        std::memset(large->Data(stream), 1, kKiB);
        const auto shared = memory.AllocateBuffer(kKiB, MemoryType::Shared);
        CopyAsync(*shared, *large, kKiB, stream);
    }
    const Raw dedicated(memory.Allocate(kKiB, MemoryFlags::Dedicated | MemoryFlags::Zeroed), free);
    const auto moved = memory.AllocateBuffer(2 * kMiB, stream);
    static_cast<void>(memory.GetStatistics());
    memory.Trim();
    memory.Synchronize();
}

/// Gives what went wrong, or null.
const char* RunTrial(const Setup& setup, const Plan& faults, bool& struck) {
    MemoryOptions options;
    options.virtual_memory = setup.virtual_memory;
    options.pooling = setup.pooling;
    options.checking = setup.checking;
    std::optional<DrvGPU> gpu(std::in_place, CreateBackend(BackendType::CPU), options);
    MemoryManager& memory = gpu->GetMemoryManager();
    auto witness = memory.AllocateBuffer(kWitnessBytes);
    std::memset(witness->Data(), kWitnessByte, kWitnessBytes);

    plan = faults;
    try {
        UsePool(memory);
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
    UsePool(memory);
    const auto* const bytes = witness->Data<unsigned char>();
    if (std::count(bytes, bytes + kWitnessBytes, kWitnessByte) != kWitnessBytes) {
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
    RunTrial(setup, {}, struck);  // makes what the process keeps for good
    int wrong = 0;
    for (std::size_t skip = 0;; ++skip) {
        const std::ptrdiff_t blocks = live_blocks;
        const char* problem = RunTrial(setup, {skip, count}, struck);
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
    for (const Setup& setup :
         {Setup{"virtual memory", true, true, false}, Setup{"slabs", false, true, false},
          Setup{"no pooling", true, false, false}, Setup{"checking", true, true, true}}) {
        wrong += Sweep(setup, 1) + Sweep(setup, kUnlimited);
    }
    return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
