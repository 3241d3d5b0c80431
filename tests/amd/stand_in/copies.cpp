// What the runtime asks of the copy engines.

#include "tests/amd/stand_in/stand_in.hpp"

namespace drv_gpu_lib::test::hsa {
namespace {

Box Locate(const hsa_pitched_ptr_t& memory, const hsa_dim3_t& at) {
    return {
        static_cast<std::byte*>(memory.base) + at.x + (at.y * memory.pitch) + (at.z * memory.slice),
        memory.pitch, memory.slice};
}

}  // namespace

void CopyBox(const Box& dst, const Box& src, std::size_t width, std::size_t height,
             std::size_t depth) {
    for (std::size_t z = 0; z < depth; ++z) {
        for (std::size_t y = 0; y < height; ++y) {
            Move(dst.start + (z * dst.slice_pitch) + (y * dst.row_pitch),
                 src.start + (z * src.slice_pitch) + (y * src.row_pitch), width);
        }
    }
}

extern "C" {

hsa_status_t hsa_amd_memory_async_copy(void* dst, hsa_agent_t /*dst_agent*/, const void* src,
                                       hsa_agent_t /*src_agent*/, std::size_t size,
                                       std::uint32_t num_dep_signals,
                                       const hsa_signal_t* dep_signals,
                                       hsa_signal_t completion_signal) {
    return Schedule(num_dep_signals, dep_signals, completion_signal, [=] { Move(dst, src, size); });
}

hsa_status_t hsa_amd_memory_async_copy_rect(
    const hsa_pitched_ptr_t* dst, const hsa_dim3_t* dst_offset, const hsa_pitched_ptr_t* src,
    const hsa_dim3_t* src_offset, const hsa_dim3_t* range, hsa_agent_t /*copy_agent*/,
    hsa_amd_copy_direction_t /*dir*/, std::uint32_t num_dep_signals,
    const hsa_signal_t* dep_signals, hsa_signal_t completion_signal) {
    return Schedule(num_dep_signals, dep_signals, completion_signal,
                    [to = Locate(*dst, *dst_offset), from = Locate(*src, *src_offset),
                     size = *range] { CopyBox(to, from, size.x, size.y, size.z); });
}

hsa_status_t hsa_amd_svm_prefetch_async(void* /*ptr*/, std::size_t /*size*/, hsa_agent_t /*agent*/,
                                        std::uint32_t num_dep_signals,
                                        const hsa_signal_t* dep_signals,
                                        hsa_signal_t completion_signal) {
    return Schedule(num_dep_signals, dep_signals, completion_signal, [] {});
}

hsa_status_t hsa_amd_profiling_async_copy_enable(bool /*enable*/) {
    return HSA_STATUS_SUCCESS;
}

}  // extern "C"

// ROCm 5.2's headers lack the next three, and later ones give their engines another type.
hsa_status_t CopyOnEngine(void* dst, hsa_agent_t dst_agent, const void* src, hsa_agent_t src_agent,
                          std::size_t size, std::uint32_t count, const hsa_signal_t* after,
                          hsa_signal_t done) asm("hsa_amd_memory_async_copy_on_engine");
hsa_status_t ListFreeEngines(hsa_agent_t dst, hsa_agent_t src,
                             std::uint32_t* mask) asm("hsa_amd_memory_copy_engine_status");
hsa_status_t ListBestEngines(hsa_agent_t dst, hsa_agent_t src,
                             std::uint32_t* mask) asm("hsa_amd_memory_get_preferred_copy_engine");

hsa_status_t CopyOnEngine(void* dst, hsa_agent_t dst_agent, const void* src, hsa_agent_t src_agent,
                          std::size_t size, std::uint32_t count, const hsa_signal_t* after,
                          hsa_signal_t done) {
    return hsa_amd_memory_async_copy(dst, dst_agent, src, src_agent, size, count, after, done);
}
hsa_status_t ListFreeEngines(hsa_agent_t /*dst*/, hsa_agent_t /*src*/, std::uint32_t* mask) {
    return Put(mask, 0b11U);
}
hsa_status_t ListBestEngines(hsa_agent_t dst, hsa_agent_t src, std::uint32_t* mask) {
    return ListFreeEngines(dst, src, mask);
}

}  // namespace drv_gpu_lib::test::hsa
