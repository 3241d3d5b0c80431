#include "DrvGPU/memory/managed.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "DrvGPU/core/backends.hpp"
#include "src/order/open_backends.hpp"

namespace drv_gpu_lib {
namespace {

std::atomic<Arena*> chosen_arena{nullptr};

/// Stands before each object, since `delete` is told nothing but its address.
struct ObjectHeader {
    Arena* arena;
    std::uint64_t bytes : 58;
    std::uint64_t alignment_log2 : 6;
};
static_assert(sizeof(ObjectHeader) == 16);

}  // namespace

Arena& GetDefaultArena() {
    if (Arena* const chosen = chosen_arena.load()) return *chosen;
    const detail::HeldReports reports;
    // Never destroyed: static objects may delete theirs at any point of the exit.
    static Arena* const own = [] {
        std::shared_ptr<IBackend> backend = detail::FindOldestWithManager();
        if (!backend) backend = CreateBackend(BackendType::AUTO);
        MemoryManager memory(backend.get());
        return new Arena(memory);
    }();
    return *own;
}

Arena* SetDefaultArena(Arena* arena) noexcept {
    return chosen_arena.exchange(arena);
}

void* Managed::Allocate(std::size_t bytes, std::align_val_t alignment, Arena& arena) {
    const std::size_t lead = std::max(static_cast<std::size_t>(alignment), sizeof(ObjectHeader));
    const std::size_t total = std::min(bytes, 2 * detail::kLargestRequest) + lead;
    std::byte* const object = static_cast<std::byte*>(arena.allocate(total, lead)) + lead;
    const ObjectHeader header{&arena, total & ((std::uint64_t{1} << 58U) - 1),
                              detail::FloorLog2(lead) & 63U};
    std::memcpy(object - sizeof header, &header, sizeof header);
    return object;
}

void Managed::Free(void* object) noexcept {
    if (object == nullptr || detail::IsProcessHalted()) return;
    ObjectHeader header{};
    std::memcpy(&header, static_cast<std::byte*>(object) - sizeof header, sizeof header);
    const std::size_t lead = std::size_t{1} << header.alignment_log2;
    header.arena->deallocate(static_cast<std::byte*>(object) - lead, header.bytes, lead);
}

}  // namespace drv_gpu_lib
