#pragma once

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

namespace drv_gpu_lib::detail {

/// Text in columns: the first set to the left, the others to the right.
class Table {
public:
    explicit Table(std::vector<std::string> heading) { Add(std::move(heading)); }

    void Add(std::vector<std::string> row) {
        widths_.resize(std::max(widths_.size(), row.size()));
        for (std::size_t i = 0; i < row.size(); ++i)
            widths_[i] = std::max(widths_[i], CountColumns(row[i]));
        rows_.push_back(std::move(row));
    }

    [[nodiscard]] std::string Format() const {
        std::string text;
        for (const std::vector<std::string>& row : rows_) {
            for (std::size_t i = 0; i < row.size(); ++i) {
                if (i == 0) text += row[i];
                text.append(widths_[i] - CountColumns(row[i]) + (i == 0 ? 0 : 2), ' ');
                if (i != 0) text += row[i];
            }
            text += '\n';
        }
        return text;
    }

private:
    /// One for each UTF-8 character, which is right for alphabets.
    [[nodiscard]] static std::size_t CountColumns(const std::string& text) noexcept {
        const auto starts_character = [](unsigned char byte) { return (byte & 0xC0U) != 0x80U; };
        return static_cast<std::size_t>(std::count_if(text.begin(), text.end(), starts_character));
    }
    std::vector<std::vector<std::string>> rows_;
    std::vector<std::size_t> widths_;
};

}  // namespace drv_gpu_lib::detail
