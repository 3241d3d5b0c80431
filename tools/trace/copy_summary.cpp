#include "tools/trace/copy_summary.hpp"

#include <algorithm>

namespace drv_gpu_lib::tools {

void CopyTally::Add(const TraceCopy& copy) noexcept {
    ++count;
    bytes = detail::SaturatingAdd(bytes, copy.bytes);
    if (copy.duration_ns == 0) return;
    const double taken = static_cast<double>(copy.duration_ns) / 1e9;
    timed_bytes += static_cast<double>(copy.bytes);
    seconds += taken;
    if (copy.link_bytes_per_s == 0) return;
    compared_seconds += taken;
    link_seconds += static_cast<double>(copy.bytes) / static_cast<double>(copy.link_bytes_per_s);
}

std::vector<CopyGroup> GroupCopies(const Trace& trace) {
    std::vector<CopyGroup> groups;
    for (const TraceCopy& copy : trace.copies) {
        auto group = std::find_if(groups.begin(), groups.end(),
                                  [&](const CopyGroup& each) { return each.kind == copy.kind; });
        if (group == groups.end()) group = groups.insert(group, {copy.kind, {}, {}});
        group->all.Add(copy);
        if (copy.bytes != 0) group->by_size[detail::FloorPowerOfTwo(copy.bytes)].Add(copy);
        group->link_bytes_per_s = std::max(group->link_bytes_per_s, copy.link_bytes_per_s);
    }
    std::stable_sort(groups.begin(), groups.end(), [](const CopyGroup& a, const CopyGroup& b) {
        return a.all.bytes > b.all.bytes;
    });
    return groups;
}

}  // namespace drv_gpu_lib::tools
