#pragma once

#include <cstdint>
#include <string>

#include "python/torch/abi/convert.hpp"

namespace drv_gpu_lib::pytorch {

struct Shortfall {
    std::size_t bytes = 0;
    int device = 0;
    std::size_t total = 0;
    std::size_t free = 0;
    /// By the memory fraction.
    std::size_t allowed = 0;
    std::size_t in_private_pools = 0;
};

/// It starts with the phrases of PyTorch's own message, which programs search for and parse.
[[nodiscard]] inline std::string DescribeShortage(const Shortfall& facts, const Statistics& now,
                                                  const char* reason) {
    using c10::CachingAllocator::format_size;
    const std::int64_t allocated = now.bytes[0].current;
    const std::int64_t unallocated = std::max<std::int64_t>(now.reserved[0].current - allocated, 0);
    std::string text =
        c10::str("CUDA out of memory. Tried to allocate ", format_size(facts.bytes), ". GPU ",
                 facts.device, " has a total capacity of ", format_size(facts.total), " of which ",
                 format_size(facts.free), " is free. ");
    if (facts.allowed < facts.total) text += format_size(facts.allowed) + " allowed; ";
    text += "Of the allocated memory " + format_size(static_cast<std::uint64_t>(allocated)) +
            " is allocated by PyTorch, ";
    if (facts.in_private_pools != 0) {
        text += "with " + format_size(facts.in_private_pools) +
                " allocated in private pools (e.g., CUDA Graphs), ";
    }
    return text + "and " + format_size(static_cast<std::uint64_t>(unallocated)) +
           " is reserved by PyTorch but unallocated. DrvGPU: " + reason;
}

}  // namespace drv_gpu_lib::pytorch
