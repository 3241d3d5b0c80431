#pragma once

#include <algorithm>
#include <cwchar>
#include <iomanip>
#include <locale>
#include <sstream>
#include <string>
#include <string_view>

// Tags come from the application, and may hold anything.

namespace drv_gpu_lib::detail {

/// The length of the well-formed UTF-8 character that `text` starts with, or 0.
[[nodiscard]] inline std::size_t MeasureCharacter(std::string_view text) {
    if (static_cast<unsigned char>(text[0]) < 0x80) return 1;
    // This facet converts between UTF-8 and UTF-32 in every locale.
    const auto& utf8 =
        std::use_facet<std::codecvt<char32_t, char, std::mbstate_t>>(std::locale::classic());
    std::mbstate_t state{};
    const char* read = text.data();
    char32_t code = 0;
    char32_t* written = &code;
    utf8.in(state, text.data(), text.data() + text.size(), read, &code, &code + 1, written);
    // Some versions of libstdc++ let surrogates through, which UTF-8 forbids.
    const bool surrogate = code >= 0xD800 && code < 0xE000;
    return written == &code || surrogate ? 0 : static_cast<std::size_t>(read - text.data());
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

/// MakePrintable between apostrophes, with a backslash before each apostrophe and backslash in it.
[[nodiscard]] inline std::string QuoteForMessage(std::string_view text, std::size_t limit = 200) {
    std::ostringstream quoted;
    quoted << std::quoted(MakePrintable(text, limit), '\'');
    return quoted.str();
}

/// Whether a spreadsheet would run a cell that starts so, or the cell starts with the apostrophe
/// that prevents it.
[[nodiscard]] inline bool NeedsApostrophe(std::string_view cell) noexcept {
    return !cell.empty() && std::string_view("=+-@' ").find(cell.front()) != std::string_view::npos;
}

}  // namespace drv_gpu_lib::detail
