#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "tools/workloads/allocation_blocks.hpp"

namespace drv_gpu_lib::benchmarks {

using SharedBufferAllocator = tools::BasicAllocator<std::shared_ptr<IMemoryBuffer>, Stream>;
using TypedBufferAllocator = tools::BasicAllocator<Buffer<float>, Stream>;

/// What decides the workloads that a contender runs.
enum class Role : std::uint8_t {
    /// MemoryManager::Allocate on a Stream.
    RawDoor,
    BareHandleDoor,
    OtherDoor,
    /// The raw door of an earlier version.
    EarlierVersion,
    /// cudaMallocAsync.
    DriverPool,
    /// Another pool that takes the stream of a free into account.
    OrderedPeer,
    /// A pool that frees a block for the stream that allocated it.
    Peer,
    /// It calls the driver for every request, so the long workloads would take minutes.
    Unpooled
};

template <typename Interface>
struct Contender {
    std::string name;
    Role role;
    std::function<std::unique_ptr<Interface>()> make;
    tools::StreamsOf<Interface> streams;
};

/// The ways into DrvGPU on one backend, which must outlive them, and what they are measured
/// against.
struct Contenders {
    /// The raw door comes last and version 0.1 first in the next list, so they run back to back.
    std::vector<Contender<tools::Allocator>> on_streams;
    std::vector<Contender<tools::HandleAllocator>> on_handles;
    std::vector<Contender<SharedBufferAllocator>> shared_buffers;
    std::vector<Contender<TypedBufferAllocator>> typed_buffers;

    /// Those that give raw pointers.
    template <typename Visit>
    void ForEachRaw(const Visit& visit) const {
        for (const auto& contender : on_streams) visit(contender);
        for (const auto& contender : on_handles) visit(contender);
    }

    /// Those that are compared on many streams and among many holes.
    template <typename Visit>
    void ForEachAtScale(const Visit& visit) const {
        ForEachRaw([&](const auto& contender) {
            const Role role = contender.role;
            if (role == Role::RawDoor || role == Role::BareHandleDoor ||
                role == Role::EarlierVersion || role == Role::DriverPool) {
                visit(contender);
            }
        });
    }

    template <typename Visit>
    void ForEach(const Visit& visit) const {
        ForEachRaw(visit);
        for (const auto& contender : shared_buffers) visit(contender);
        for (const auto& contender : typed_buffers) visit(contender);
    }
};

[[nodiscard]] Contenders ListContenders(IBackend& backend);

}  // namespace drv_gpu_lib::benchmarks
