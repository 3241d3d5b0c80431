#pragma once

#include <algorithm>
#include <string>
#include <string_view>

// Tags come from the application, and may hold anything.

namespace drv_gpu_lib::detail {

/// The length of the well-formed UTF-8 character that `text` starts with, or 0.
[[nodiscard]] inline std::size_t MeasureCharacter(std::string_view text) noexcept {
    const auto at = [&](std::size_t i) -> unsigned { return static_cast<unsigned char>(text[i]); };
    if (at(0) < 0x80) return 1;
    if (at(0) < 0xC2 || at(0) > 0xF4) return 0;
    const std::size_t length = 2U + (at(0) >= 0xE0 ? 1U : 0U) + (at(0) >= 0xF0 ? 1U : 0U);
    if (text.size() < length) return 0;
    for (std::size_t i = 1; i < length; ++i) {
        if ((at(i) & 0xC0U) != 0x80) return 0;
    }
    const bool overlong = (at(0) == 0xE0 && at(1) < 0xA0) || (at(0) == 0xF0 && at(1) < 0x90);
    const bool beyond = (at(0) == 0xED && at(1) > 0x9F) || (at(0) == 0xF4 && at(1) > 0x8F);
    return overlong || beyond ? 0 : length;
}

/// One line of valid UTF-8, of `limit` bytes at most. Control characters and stray bytes become
/// '?'.
[[nodiscard]] inline std::string MakePrintable(std::string_view text, std::size_t limit = 200) {
    std::string printable;
    while (!text.empty()) {
        const std::size_t length = MeasureCharacter(text);
        if (printable.size() + std::max<std::size_t>(length, 1) > limit) break;
        const bool control = static_cast<unsigned char>(text[0]) < 0x20 || text[0] == 0x7F;
        printable += length == 0 || control ? std::string_view("?") : text.substr(0, length);
        text.remove_prefix(std::max<std::size_t>(length, 1));
    }
    return printable;
}

/// Whether a spreadsheet would run a cell that starts so, or the cell starts with the apostrophe
/// that prevents it.
[[nodiscard]] inline bool NeedsApostrophe(std::string_view cell) noexcept {
    return !cell.empty() && std::string_view("=+-@' ").find(cell.front()) != std::string_view::npos;
}

}  // namespace drv_gpu_lib::detail
