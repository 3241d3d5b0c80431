#include "tools/workloads/copy_workloads.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <future>
#include <thread>

#include "tools/workloads/timing.hpp"

namespace drv_gpu_lib::tools {
namespace {

/// Calls `visit(offset, word, size)` for each 8 bytes of the pattern, on several threads if there
/// are many.
template <typename Visit>
void ForEachWord(std::size_t bytes, std::uint64_t seed, Visit visit) {
    const auto visit_range = [&](std::size_t begin, std::size_t end) {
        const auto word_at = [&](std::size_t at) { return (at + seed) * 0x9E3779B97F4A7C15U; };
        std::size_t at = begin;
        for (; at + 8 <= end; at += 8) visit(at, word_at(at), std::size_t{8});
        if (at != end) visit(at, word_at(at), end - at);
    };
    static const unsigned threads = std::clamp(std::thread::hardware_concurrency(), 1U, 16U);
    const std::size_t share = std::max(8 * kMiB, detail::AlignUp((bytes / threads) + 1, 8));
    std::vector<std::future<void>> helpers;
    for (std::size_t begin = share; begin < bytes; begin += share) {
        helpers.push_back(
            std::async(std::launch::async, visit_range, begin, std::min(begin + share, bytes)));
    }
    visit_range(0, std::min(share, bytes));
    for (std::future<void>& helper : helpers) helper.get();
}

std::uint64_t GetFreshSeed() {
    static std::atomic<std::uint64_t> next{1};
    return next.fetch_add(2);
}

}  // namespace

void WritePattern(std::byte* data, std::size_t bytes, std::uint64_t seed) {
    ForEachWord(bytes, seed, [&](std::size_t at, std::uint64_t word, std::size_t size) {
        std::memcpy(data + at, &word, size);
    });
}

void CheckPattern(const std::byte* data, std::size_t bytes, std::uint64_t seed) {
    ForEachWord(bytes, seed, [&](std::size_t at, std::uint64_t word, std::size_t size) {
        if (std::memcmp(data + at, &word, size) == 0) return;
        throw DeviceError("the data is wrong at byte " + std::to_string(at) + " of " +
                          std::to_string(bytes));
    });
}

std::vector<double> TimeHostCopies(IMemoryBuffer& buffer, CopyDirection direction,
                                   std::size_t bytes, double duration,
                                   const std::vector<HostContender>& contenders) {
    const std::size_t stride = detail::AlignUp(bytes, 4 * kKiB);
    // It carries over from one measurement to the next, which would else start on cached data.
    thread_local std::size_t offset = 0;
    std::vector<std::function<void()>> steps;
    steps.reserve(contenders.size());
    for (const HostContender& contender : contenders) {
        steps.emplace_back([&] {
            offset = offset + stride + bytes <= contender.arena.size ? offset + stride : 0;
            contender.copy(contender.arena.data + offset, bytes);
        });
    }
    std::vector<double> seconds = TimeInTurns(duration, steps);
    CheckHostCopies(buffer, direction, bytes, contenders);
    return seconds;
}

void CheckHostCopies(IMemoryBuffer& buffer, CopyDirection direction, std::size_t bytes,
                     const std::vector<HostContender>& contenders) {
    const bool upload = direction == CopyDirection::Upload;
    const HostCopy other_way =
        GetOwnCopy(buffer, upload ? CopyDirection::Download : CopyDirection::Upload);
    for (const auto& [copy, arena] : contenders) {
        const std::uint64_t seed = GetFreshSeed();
        WritePattern(arena.data, bytes, seed);
        (upload ? copy : other_way)(arena.data, bytes);
        Fill(arena.data, bytes, std::uint8_t{0});
        (upload ? other_way : copy)(arena.data, bytes);
        CheckPattern(arena.data, bytes, seed);
    }
}

std::vector<double> TimeDeviceCopies(IMemoryBuffer& dst, IMemoryBuffer& src, HostArena scratch,
                                     std::size_t bytes, double duration,
                                     const std::vector<std::function<void()>>& copies) {
    for (const std::function<void()>& copy : copies) {
        const std::uint64_t seed = GetFreshSeed();
        WritePattern(scratch.data, bytes, seed);
        Copy(src, scratch.data, bytes);
        copy();
        Fill(scratch.data, bytes, std::uint8_t{0});
        Copy(scratch.data, dst, bytes);
        CheckPattern(scratch.data, bytes, seed);
    }
    return TimeInTurns(duration, copies);
}

HostCopy GetOwnCopy(IMemoryBuffer& buffer, CopyDirection direction) {
    return [&buffer, direction](std::byte* host, std::size_t bytes) {
        const bool done = direction == CopyDirection::Upload ? buffer.CopyFromHost(host, bytes)
                                                             : buffer.CopyToHost(host, bytes);
        if (!done) throw DeviceError(GetLastError());
    };
}

}  // namespace drv_gpu_lib::tools
