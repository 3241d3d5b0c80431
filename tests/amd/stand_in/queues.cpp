// Queues of AQL packets. A thread serves each, one packet at a time.

#include <hsa/amd_hsa_queue.h>

#include <atomic>
#include <thread>

#include "tests/amd/stand_in/stand_in.hpp"

namespace drv_gpu_lib::test::hsa {
namespace {

/// AMD's own packet, which waits for a value of a signal.
struct ValueBarrier {
    std::uint16_t header;
    std::uint8_t format;
    hsa_signal_t signal;
    hsa_signal_value_t value;
    hsa_signal_value_t mask;
    hsa_signal_condition_t condition;
};
constexpr std::uint8_t kValueBarrierFormat = 2;

union Packet {
    hsa_barrier_and_packet_t barrier;
    hsa_kernel_dispatch_packet_t dispatch;
    ValueBarrier value_barrier;
};
static_assert(sizeof(Packet) == 64);

struct Queue {
    amd_queue_t fields{};  // first, since the runtime is given their address
    std::atomic<std::uint64_t> read{0};
    std::atomic<std::uint64_t> written{0};
    std::atomic<bool> closing{false};
    std::vector<Packet> ring;
    std::thread server;
};

Queue& GetQueue(const hsa_queue_t* queue) {
    return *FromHandle<Queue>(ToHandle(queue));
}

unsigned GetType(const Packet& packet) {
    return __atomic_load_n(&packet.barrier.header, __ATOMIC_ACQUIRE) & 0xFFU;
}

void Run(const Packet& packet) {
    const unsigned type = GetType(packet);
    std::uint64_t start = GetTime();
    if (type == HSA_PACKET_TYPE_KERNEL_DISPATCH) {
        RunKernel(packet.dispatch);
    } else if (type == HSA_PACKET_TYPE_BARRIER_AND) {
        for (const hsa_signal_t signal : packet.barrier.dep_signal) {
            if (signal.handle != 0) WaitUntil([&] { return Load(signal) == 0; });
        }
        start = GetTime();
    } else if (const ValueBarrier& wait = packet.value_barrier;
               type == HSA_PACKET_TYPE_VENDOR_SPECIFIC && wait.format == kValueBarrierFormat) {
        WaitUntil([&] {
            return wait.signal.handle == 0 ||
                   Holds(wait.condition, Load(wait.signal) & wait.mask, wait.value);
        });
        start = GetTime();
    } else {
        Fail("cannot run a packet of type " + std::to_string(type));
    }
    Complete(packet.barrier.completion_signal, start);
}

void Serve(Queue& queue) {
    for (;;) {
        Packet& slot = queue.ring[queue.read % queue.ring.size()];
        const auto has_packet = [&] { return GetType(slot) != HSA_PACKET_TYPE_INVALID; };
        WaitUntil([&] { return has_packet() || queue.closing; });
        if (!has_packet()) return;
        const Packet packet = slot;
        __atomic_store_n(&slot.barrier.header, HSA_PACKET_TYPE_INVALID, __ATOMIC_RELEASE);
        ++queue.read;
        Run(packet);
    }
}

}  // namespace

extern "C" {

hsa_status_t hsa_queue_create(hsa_agent_t /*agent*/, std::uint32_t size, hsa_queue_type32_t type,
                              void (* /*callback*/)(hsa_status_t, hsa_queue_t*, void*),
                              void* /*data*/, std::uint32_t /*private_segment_size*/,
                              std::uint32_t /*group_segment_size*/, hsa_queue_t** queue) {
    static std::atomic<std::uint64_t> ids{0};
    auto* const own = new Queue;
    own->ring.resize(size);
    for (Packet& packet : own->ring) packet.barrier.header = HSA_PACKET_TYPE_INVALID;
    hsa_queue_t& shown = own->fields.hsa_queue;
    shown.type = type;
    shown.features = HSA_QUEUE_FEATURE_KERNEL_DISPATCH;
    shown.base_address = own->ring.data();
    shown.size = size;
    shown.id = ids++;
    hsa_signal_create(0, 0, nullptr, &shown.doorbell_signal);
    own->server = std::thread(Serve, std::ref(*own));
    *queue = &shown;
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_queue_destroy(hsa_queue_t* queue) {
    Queue& own = GetQueue(queue);
    own.closing = true;
    hsa_signal_store_relaxed(queue->doorbell_signal, 0);
    own.server.join();
    hsa_signal_destroy(queue->doorbell_signal);
    delete &own;
    return HSA_STATUS_SUCCESS;
}

std::uint64_t hsa_queue_add_write_index_screlease(const hsa_queue_t* queue, std::uint64_t value) {
    return GetQueue(queue).written.fetch_add(value);
}
std::uint64_t hsa_queue_load_write_index_relaxed(const hsa_queue_t* queue) {
    return GetQueue(queue).written;
}
std::uint64_t hsa_queue_load_read_index_relaxed(const hsa_queue_t* queue) {
    return GetQueue(queue).read;
}
std::uint64_t hsa_queue_load_read_index_scacquire(const hsa_queue_t* queue) {
    return GetQueue(queue).read;
}

hsa_status_t hsa_amd_queue_set_priority(hsa_queue_t* /*queue*/,
                                        hsa_amd_queue_priority_t /*priority*/) {
    return HSA_STATUS_SUCCESS;
}
hsa_status_t hsa_amd_profiling_set_profiler_enabled(hsa_queue_t* /*queue*/, int /*enable*/) {
    return HSA_STATUS_SUCCESS;
}

}  // extern "C"

}  // namespace drv_gpu_lib::test::hsa
