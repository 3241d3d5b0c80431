#include "DrvGPU/core/sizes.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdint>
#include <iomanip>
#include <locale>
#include <optional>
#include <sstream>

#include "DrvGPU/core/errors.hpp"
#include "src/system/text.hpp"

namespace drv_gpu_lib {
namespace {

/// Holds the product of any two 64-bit numbers.
__extension__ using Product = unsigned __int128;

/// The digits before and after a point. They stay apart because a double would round a count
/// above 2^53.
struct Decimal {
    std::string_view integer;
    std::string_view fraction;

    /// `text` has only digits and points. Empty unless it has a digit, and one point at most.
    static std::optional<Decimal> Split(std::string_view text) {
        const std::size_t point = std::min(text.find('.'), text.size());
        const Decimal number{text.substr(0, point), text.substr(std::min(point + 1, text.size()))};
        if (number.integer.empty() && number.fraction.empty()) return std::nullopt;
        if (number.fraction.find('.') != std::string_view::npos) return std::nullopt;
        return number;
    }

    [[nodiscard]] bool IsInteger() const {
        return fraction.find_first_not_of('0') == std::string_view::npos;
    }

    /// The product, rounded down. Empty if the digits before the point exceed 64 bits.
    [[nodiscard]] std::optional<Product> Times(std::size_t factor) const {
        std::uint64_t value = 0;
        const auto result = std::from_chars(integer.data(), integer.data() + integer.size(), value);
        if (result.ec == std::errc::result_out_of_range) return std::nullopt;
        // Long multiplication from the last digit is exact for a fraction of any length.
        Product carry = 0;
        for (auto digit = fraction.rbegin(); digit != fraction.rend(); ++digit)
            carry = (carry + (Product{factor} * static_cast<unsigned>(*digit - '0'))) / 10;
        return (Product{value} * factor) + carry;
    }
};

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
        std::ostringstream message;
        message << std::quoted(text, '\'') << " is not a size: " << reason;
        return InvalidArgument(message.str());
    };
    const std::string lower = detail::ToLower(detail::TrimSpace(text));
    if (lower == "unlimited") return kUnlimited;
    const std::string_view view = lower;
    const std::size_t split = std::min(view.find_first_not_of("0123456789."), view.size());
    const std::optional<Decimal> number = Decimal::Split(view.substr(0, split));
    const std::string_view unit = detail::TrimSpace(view.substr(split));
    constexpr const char* kForms = "write it like 4096, 512mb, 1.5 GiB or 80%";
    if (!number) throw refuse(kForms);
    if (unit == "%") {
        if (whole == 0) throw refuse("there is nothing here to take a share of");
        const std::optional<Product> hundredfold = number->Times(whole);
        const Product all = Product{whole} * 100;
        if (!hundredfold || *hundredfold > all || (*hundredfold == all && !number->IsInteger()))
            throw refuse("a share cannot exceed 100%");
        return static_cast<std::size_t>(*hundredfold / 100);
    }
    const std::optional<std::size_t> factor = ParseUnit(unit);
    if (!factor) throw refuse(kForms);
    const std::optional<Product> bytes = number->Times(*factor);
    if (!bytes || *bytes > kUnlimited) throw refuse("it exceeds 64 bits");
    if (*factor == 1 && !number->IsInteger()) throw refuse("a fraction needs a unit");
    return static_cast<std::size_t>(*bytes);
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
