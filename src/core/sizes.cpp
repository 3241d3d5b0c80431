#include "DrvGPU/core/sizes.hpp"

#include <array>
#include <cstdint>
#include <iomanip>
#include <locale>
#include <optional>
#include <sstream>

#include "DrvGPU/core/errors.hpp"
#include "src/core/text.hpp"

namespace drv_gpu_lib {
namespace {

/// Digits with at most one point. A long double holds every 64-bit count exactly.
std::optional<long double> ParseDecimal(std::string_view text) {
    long double digits = 0;
    long double scale = 1;
    bool after_point = false;
    bool any_digit = false;
    for (const char letter : text) {
        if (letter == '.') {
            if (after_point) return std::nullopt;
            after_point = true;
            continue;
        }
        any_digit = true;
        digits = (digits * 10) + (letter - '0');
        if (after_point) scale *= 10;
    }
    return any_digit ? std::optional(digits / scale) : std::nullopt;
}

std::optional<std::size_t> ParseUnit(std::string_view unit) {
    if (unit.empty() || unit == "b" || unit == "byte" || unit == "bytes") return 1;
    const std::size_t power = std::string_view("kmgt").find(unit.front());
    const std::string_view rest = unit.substr(1);
    const bool known_rest = rest.empty() || rest == "b" || rest == "i" || rest == "ib";
    if (power == std::string_view::npos || !known_rest) return std::nullopt;
    return kKiB << (10 * power);
}

}  // namespace

std::string FormatBytes(std::size_t bytes) {
    if (bytes < kKiB) return std::to_string(bytes) + " B";
    constexpr std::array<const char*, 6> kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    const unsigned power = detail::FloorLog2(bytes) / 10;
    const std::size_t unit = std::size_t{1} << (10 * power);
    std::ostringstream text;
    text.imbue(std::locale::classic());
    text << std::fixed << std::setprecision(bytes % unit == 0 ? 0 : 2)
         << static_cast<double>(bytes) / static_cast<double>(unit) << ' ' << kUnits.at(power - 1);
    return text.str();
}

std::size_t ParseSize(std::string_view text, std::size_t whole) {
    const auto refuse = [&](const char* reason) {
        return InvalidArgument("'" + std::string(text) + "' is not a size: " + reason);
    };
    const std::string lower = detail::ToLower(detail::TrimSpace(text));
    if (lower == "unlimited") return kUnlimited;
    const std::string_view view = lower;
    const std::size_t split = std::min(view.find_first_not_of("0123456789."), view.size());
    const std::optional<long double> number = ParseDecimal(view.substr(0, split));
    const std::string_view unit = detail::TrimSpace(view.substr(split));
    constexpr const char* kForms = "write it like 4096, 512mb, 1.5 GiB or 80%";
    if (!number) throw refuse(kForms);
    if (unit == "%") {
        if (whole == 0) throw refuse("there is nothing here to take a share of");
        if (*number > 100) throw refuse("a share cannot exceed 100%");
        return static_cast<std::size_t>(*number * static_cast<long double>(whole) / 100);
    }
    const std::optional<std::size_t> factor = ParseUnit(unit);
    if (!factor) throw refuse(kForms);
    const long double bytes = *number * static_cast<long double>(*factor);
    if (!(bytes <= static_cast<long double>(kUnlimited))) throw refuse("it exceeds 64 bits");
    const auto result = static_cast<std::size_t>(bytes);
    if (*factor == 1 && static_cast<long double>(result) != bytes) {
        throw refuse("a fraction needs a unit");
    }
    return result;
}

void detail::ThrowOutOfRange(std::size_t offset, std::size_t bytes, std::size_t capacity) {
    throw InvalidArgument(std::to_string(bytes) + " bytes at offset " + std::to_string(offset) +
                          " do not fit in a buffer of " + std::to_string(capacity) + " bytes");
}

std::string detail::FormatAddress(const void* pointer) {
    std::ostringstream text;
    text.imbue(std::locale::classic());
    text << "0x" << std::hex << reinterpret_cast<std::uintptr_t>(pointer);
    return text.str();
}

}  // namespace drv_gpu_lib
