#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

namespace drv_gpu_lib::tools {

/// Puts the first `count` of `items` in order: by falling weight, and then by rising value.
template <typename Weigh>
void SortHeaviestFirst(std::vector<std::size_t>& items, std::size_t count, const Weigh& weigh) {
    const auto sorted = static_cast<std::ptrdiff_t>(std::min(items.size(), count));
    std::partial_sort(items.begin(), items.begin() + sorted, items.end(),
                      [&](std::size_t a, std::size_t b) {
                          return weigh(a) != weigh(b) ? weigh(a) > weigh(b) : a < b;
                      });
}

}  // namespace drv_gpu_lib::tools
