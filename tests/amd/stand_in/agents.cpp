// What the system, its CPU and its GPUs say about themselves.

#include <array>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "tests/amd/stand_in/stand_in.hpp"

namespace drv_gpu_lib::test::hsa {
namespace {

constexpr std::string_view kIsa = "amdgcn-amd-amdhsa--gfx1030";

// Attributes that are newer than ROCm 5.2's headers.
constexpr int kHasVirtualMemory = 0x205;
constexpr int kAvailableMemory = 0xA015;
constexpr int kTimestampFrequency = 0xA016;
constexpr int kCopyEngines = 0xA10A;
constexpr int kDies = 0xA111;
constexpr int kMemoryProperties = 0xA114;
constexpr int kMostScratch = 0xA116;
constexpr int kScratchLimit = 0xA117;

constexpr std::uint64_t kTicksPerSecond = 1'000'000'000;

hsa_status_t PutText(void* out, std::string_view text) {
    std::memcpy(out, text.data(), text.size());
    static_cast<char*>(out)[text.size()] = '\0';
    return HSA_STATUS_SUCCESS;
}

hsa_status_t DescribeAgent(hsa_agent_t agent, int attribute, void* value) {
    const bool gpu = agent.handle != kCpu.handle;
    const auto node = static_cast<std::uint32_t>(agent.handle - kCpu.handle);
    // NOLINTBEGIN(bugprone-branch-clone): unrelated attributes have equal values.
    switch (attribute) {
        case HSA_AGENT_INFO_DEVICE:
            return Put(value, gpu ? HSA_DEVICE_TYPE_GPU : HSA_DEVICE_TYPE_CPU);
        case HSA_AGENT_INFO_NAME:
            return PutText(value, gpu ? "gfx1030" : "host");
        case HSA_AMD_AGENT_INFO_PRODUCT_NAME:
            return PutText(value, "Simulated Radeon");
        case HSA_AMD_AGENT_INFO_UUID:
            return PutText(value, "GPU-0123456789abcde" + std::to_string(node));
        case HSA_AGENT_INFO_PROFILE:
            return Put(value, gpu ? HSA_PROFILE_BASE : HSA_PROFILE_FULL);
        case HSA_AGENT_INFO_VERSION_MAJOR:
        case HSA_AGENT_INFO_VERSION_MINOR:
            return Put(value, std::uint16_t{1});
        case HSA_AGENT_INFO_EXTENSIONS:
            return Put(value, std::array<std::uint8_t, 128>{});
        case HSA_AGENT_INFO_CACHE_SIZE:
            return Put(value, std::array{16U << 10U, 4U << 20U, 0U, 0U});
        case HSA_AGENT_INFO_WAVEFRONT_SIZE:
            return Put(value, 32U);
        case HSA_AGENT_INFO_WORKGROUP_MAX_SIZE:
            return Put(value, 1024U);
        case HSA_AGENT_INFO_WORKGROUP_MAX_DIM:
            return Put(value, std::array<std::uint16_t, 3>{1024, 1024, 1024});
        case HSA_AGENT_INFO_QUEUE_MAX_SIZE:
            return Put(value, 4096U);
        case HSA_AGENT_INFO_NODE:
        case HSA_AMD_AGENT_INFO_DRIVER_NODE_ID:
            return Put(value, node);
        case HSA_AMD_AGENT_INFO_CHIP_ID:
            return Put(value, 0x73BFU);
        case HSA_AMD_AGENT_INFO_BDFID:
            return Put(value, node << 8U);
        case HSA_AMD_AGENT_INFO_DOMAIN:
        case HSA_AMD_AGENT_INFO_ASIC_REVISION:
            return Put(value, 0U);
        case HSA_AMD_AGENT_INFO_CACHELINE_SIZE:
            return Put(value, 64U);
        case HSA_AMD_AGENT_INFO_COMPUTE_UNIT_COUNT:
        case HSA_AMD_AGENT_INFO_COOPERATIVE_COMPUTE_UNIT_COUNT:
            return Put(value, 8U);
        case HSA_AMD_AGENT_INFO_MAX_CLOCK_FREQUENCY:
        case HSA_AMD_AGENT_INFO_MEMORY_MAX_FREQUENCY:
            return Put(value, 1000U);
        case HSA_AMD_AGENT_INFO_MEMORY_WIDTH:
            return Put(value, 256U);
        case HSA_AMD_AGENT_INFO_MAX_WAVES_PER_CU:
            return Put(value, 32U);
        case HSA_AMD_AGENT_INFO_NUM_SIMDS_PER_CU:
        case kCopyEngines:
            return Put(value, 2U);
        case kDies:
            return Put(value, 1U);
        case HSA_AMD_AGENT_INFO_HDP_FLUSH:
            return Put(value, hsa_amd_hdp_flush_t{});
        case HSA_AMD_AGENT_INFO_COOPERATIVE_QUEUES:
        case HSA_AMD_AGENT_INFO_SVM_DIRECT_HOST_ACCESS:
            return Put(value, false);
        case kAvailableMemory:
            return Put(value, GetFreeBytes(agent));
        case kTimestampFrequency:
            return Put(value, kTicksPerSecond);
        case kMemoryProperties:
        case kMostScratch:
        case kScratchLimit:
            return Put(value, std::uint64_t{0});
        default:
            return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    }
    // NOLINTEND(bugprone-branch-clone)
}

}  // namespace

void Fail(const std::string& reason) {
    std::fprintf(stderr, "HSA stand-in: %s\n", reason.c_str());
    std::abort();
}

extern "C" {

hsa_status_t hsa_init() {
    return HSA_STATUS_SUCCESS;
}
hsa_status_t hsa_shut_down() {
    return HSA_STATUS_SUCCESS;
}

/// As on a recent kernel with XNACK off: managed memory exists, and nothing is paged on demand.
hsa_status_t hsa_system_get_info(hsa_system_info_t attribute, void* value) {
    switch (static_cast<int>(attribute)) {
        case HSA_SYSTEM_INFO_TIMESTAMP:
            return Put(value, GetTime());
        case HSA_SYSTEM_INFO_TIMESTAMP_FREQUENCY:
            return Put(value, kTicksPerSecond);
        case HSA_AMD_SYSTEM_INFO_SVM_SUPPORTED:
        case kHasVirtualMemory:
            return Put(value, true);
        case HSA_AMD_SYSTEM_INFO_SVM_ACCESSIBLE_BY_DEFAULT:
            return Put(value, false);
        default:
            return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    }
}

hsa_status_t hsa_iterate_agents(hsa_status_t (*callback)(hsa_agent_t, void*), void* data) {
    hsa_status_t status = callback(kCpu, data);
    for (const hsa_agent_t gpu : kGpus) {
        if (status == HSA_STATUS_SUCCESS) status = callback(gpu, data);
    }
    return status;
}

hsa_status_t hsa_agent_get_info(hsa_agent_t agent, hsa_agent_info_t attribute, void* value) {
    return DescribeAgent(agent, static_cast<int>(attribute), value);
}

hsa_status_t hsa_agent_iterate_isas(hsa_agent_t /*agent*/,
                                    hsa_status_t (*callback)(hsa_isa_t, void*), void* data) {
    return callback({1}, data);
}

hsa_status_t hsa_isa_get_info_alt(hsa_isa_t /*isa*/, hsa_isa_info_t attribute, void* value) {
    if (attribute == HSA_ISA_INFO_NAME) return PutText(value, kIsa);
    if (attribute != HSA_ISA_INFO_NAME_LENGTH) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    return Put(value, static_cast<std::uint32_t>(kIsa.size() + 1));
}

}  // extern "C"

}  // namespace drv_gpu_lib::test::hsa
