// The time of a load that depends on the one before it: one thread follows a chain.

#include <algorithm>

#include "tools/profile/profile.hpp"

namespace drv_gpu_lib::tools {
namespace {

// Each launch goes on from where the last one stopped, so a long chain is never found in a cache.
constexpr const char* kLatencySource = R"(
FUNCTION u32 next_link(u32 link, u32 links) {
    return (link * 1664525u + 1013904223u) & (links - 1);
}

KERNEL void make_chain(GLOBAL u32* chain, u32 links, u32 link_words) {
    const u32 link = (u32)GLOBAL_ID;
    if (link < links) chain[link * link_words] = next_link(link, links) * link_words;
}

KERNEL void follow_chain(GLOBAL const u32* chain, GLOBAL u32* position, u32 hops) {
    u32 at = *position;
    for (u32 hop = 0; hop < hops; ++hop) at = chain[at];
    *position = at;
}

KERNEL void follow_local_chain(GLOBAL u32* position, u32 links, u32 hops) {
    LOCAL u32 chain[256];
    for (u32 link = 0; link < links; ++link) chain[link] = next_link(link, links);
    u32 at = *position;
    for (u32 hop = 0; hop < hops; ++hop) at = chain[at];
    *position = at;
}
)";

/// One link in each cache line.
constexpr std::uint32_t kLinkWords = 32;

/// Odd, so that a launch never ends where it began.
std::uint32_t GetHops(const Profiler& profiler) {
    return profiler.GetScale().is_gpu ? 65'537 : 262'147;
}

/// The chain is one cycle through all links, for any power of two.
std::uint32_t FollowOnHost(std::uint32_t links, std::uint64_t hops) {
    std::uint32_t link = 0;
    for (std::uint64_t hop = 0; hop < hops % links; ++hop)
        link = ((link * 1664525U) + 1013904223U) & (links - 1);
    return link;
}

Measurement MeasureLocalLatency(Profiler& profiler) {
    constexpr std::uint32_t kLinks = 256;
    const std::uint32_t hops = GetHops(profiler);
    const Profiler::Words position = profiler.MakeOutput(1);
    std::uint64_t total = 0;
    const double seconds = profiler.Time([&] {
        profiler.Enqueue("follow_local_chain", 1, {*position, kLinks, hops}, 1);
        total += hops;
    });
    Profiler::Check("follow_local_chain", Profiler::Download(*position),
                    [&](std::uint32_t /*index*/) { return FollowOnHost(kLinks, total); });
    return {static_cast<double>(hops), seconds};
}

Measurement MeasureLatency(Profiler& profiler, MemoryType type, std::size_t bytes) {
    const auto links = static_cast<std::uint32_t>(bytes / sizeof(std::uint32_t) / kLinkWords);
    const Profiler::Words chain = profiler.GetMemory().AllocateBuffer(bytes, type);
    const Profiler::Words position = profiler.MakeOutput(1);
    const DeviceAccess access(*chain);
    profiler.Enqueue("make_chain", std::max(links, ProfileScale::kGroupSize),
                     {*chain, links, kLinkWords});
    std::uint64_t total = 0;
    const auto follow = [&](std::uint32_t hops) {
        profiler.Enqueue("follow_chain", 1, {*chain, *position, hops}, 1);
        total += hops;
    };
    if (bytes <= 32 * kMiB) follow(links);  // One lap fills whatever cache can hold the chain.
    const std::uint32_t hops = GetHops(profiler);
    const double seconds = profiler.Time([&] { follow(hops); });
    Profiler::Check("follow_chain", Profiler::Download(*position), [&](std::uint32_t /*index*/) {
        return FollowOnHost(links, total) * kLinkWords;
    });
    return {static_cast<double>(hops), seconds};
}

std::vector<ProfileGroup> ListLatency(const ProfileScale& scale) {
    ProfileGroup group{"latency", "Latency of one load", ProfileUnit::Nanoseconds};
    const auto add = [&](const std::string& name, MemoryType type, std::size_t bytes) {
        group.cases.push_back({name + " " + FormatBytes(bytes), bytes, [=](Profiler& profiler) {
                                   return MeasureLatency(profiler, type, bytes);
                               }});
    };
    const std::size_t largest = scale.words * sizeof(std::uint32_t);
    group.cases.push_back({"local", kKiB, MeasureLocalLatency});
    for (std::size_t bytes = 16 * kKiB; bytes < largest; bytes *= 8)
        add("device", MemoryType::Device, bytes);
    add("device", MemoryType::Device, largest);
    add("mapped", MemoryType::Shared, std::min(largest, 128 * kMiB));
    return {group};
}

}  // namespace

ProfilePart GetLatencyPart() {
    return {kLatencySource, ListLatency};
}

}  // namespace drv_gpu_lib::tools
