#pragma once

#include <string>

#include "src/diagnostics/escape.hpp"
#include "src/pool/pool_types.hpp"

namespace drv_gpu_lib::detail {

/// A live block, as messages name it.
struct BlockFacts {
    const void* pointer = nullptr;
    std::size_t size = 0;
    MemoryType type = MemoryType::Device;
    BlockState owner = BlockState::Raw;
    std::string tag;

    /// "1024 bytes of Device memory at 0x7f... tagged 'weights'".
    [[nodiscard]] std::string Describe() const {
        return std::to_string(size) + " bytes of " + ToString(type) + " memory at " +
               FormatAddress(pointer) + (tag.empty() ? "" : " tagged " + QuoteForMessage(tag, 60));
    }
};

}  // namespace drv_gpu_lib::detail
