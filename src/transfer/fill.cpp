#include <algorithm>
#include <cstring>
#include <vector>

#include "src/transfer/copy_team.hpp"
#include "src/transfer/kernel_moves.hpp"
#include "src/transfer/routing.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// The least of 1, 2 and 4 bytes that the pattern is made of, or else its whole size.
std::size_t GetPeriod(const std::byte* pattern, std::size_t size) noexcept {
    for (const std::size_t period : {1U, 2U, 4U}) {
        if (size % period == 0 && std::memcmp(pattern, pattern + period, size - period) == 0) {
            return period;
        }
    }
    return size;
}

/// The pattern over and over: enough for a cheap copy, and no more than `bytes`.
std::vector<std::byte> Repeat(const std::byte* pattern, std::size_t period, std::size_t bytes) {
    std::size_t count = std::max<std::size_t>(1, std::min(bytes, 32 * kKiB) / period);
    // Copies of a multiple of 16 bytes are aligned alike, so the kernel moves wide words.
    if (count * period < bytes && count > 16) count -= count % 16;
    std::vector<std::byte> seed(count * period);
    for (std::size_t i = 0; i < count; ++i) std::memcpy(&seed[i * period], pattern, period);
    return seed;
}

void FillOnHost(std::byte* dst, std::size_t bytes, const std::vector<std::byte>& seed) {
    RunInParallel(bytes, [&](std::size_t begin, std::size_t size) {
        for (std::size_t at = begin; at < begin + size;) {
            const std::size_t phase = at % seed.size();
            const std::size_t part = std::min(seed.size() - phase, begin + size - at);
            std::memcpy(dst + at, &seed[phase], part);
            at += part;
        }
    });
}

}  // namespace

void EnqueueFill(const Channel& channel, const Endpoint& dst, std::size_t bytes,
                 const void* pattern, std::size_t pattern_bytes) {
    const auto* const unit = static_cast<const std::byte*>(pattern);
    const std::size_t period = GetPeriod(unit, pattern_bytes);
    Endpoint target = dst;
    if (channel.backend != nullptr) Classify(channel, target, bytes, /*matters=*/true);
    if (target.region.OnHost()) {
        Drain(channel);
        FillOnHost(target.region.Address(), bytes, Repeat(unit, period, bytes));
        return;
    }
    if (!IsLocal(channel, target)) {
        Drain(channel);
        OnOwnChannel(target, [&](const Channel& own) {
            EnqueueFill(own, target, bytes, pattern, pattern_bytes);
        });
        return;
    }
    IQueue& queue = channel.stream->GetQueue();
    const auto start = reinterpret_cast<std::uintptr_t>(target.region.base) + target.region.offset;
    if (period <= 4 && period != 3 && start % period == 0) {
        std::uint32_t word = 0;
        std::memcpy(&word, unit, period);
        queue.Fill(target.region, bytes, word, period);
        return;
    }
    // No driver has a fill for this. Upload the start, and repeat it on the device.
    std::vector<std::byte> seed = Repeat(unit, period, bytes);
    EnqueueCopy({channel.backend, channel.stream, /*blocking=*/false}, target,
                {nullptr, {Space::Pageable, seed.data(), 0}, nullptr}, seed.size());
    std::size_t done = seed.size();
    const Extent repeats{done, (bytes / done) - 1};
    if (repeats.height >= kLeastBatch && done <= 64 * kKiB && !target.recognised &&
        MoveBox(channel, target.region + done, {done, 0}, target.region, {0, 0}, repeats)) {
        done += repeats.width * repeats.height;
    }
    for (; done < bytes; done *= 2) {
        queue.Copy(target.region + done, target.region, std::min(done, bytes - done));
    }
}

}  // namespace drv_gpu_lib::detail
