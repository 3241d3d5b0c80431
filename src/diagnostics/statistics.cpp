#include "DrvGPU/diagnostics/statistics.hpp"

#include <algorithm>
#include <iomanip>
#include <iostream>
#include <locale>
#include <sstream>

#include "src/diagnostics/escape.hpp"
#include "src/diagnostics/table.hpp"

namespace drv_gpu_lib {
namespace {

std::string FormatShare(double share) {
    return std::to_string(static_cast<int>(share * 100)) + "%";
}

std::vector<std::string> MakeRow(const std::string& name, const PoolStatistics& pool) {
    const double hits = static_cast<double>(pool.cache_hits) /
                        static_cast<double>(std::max<std::size_t>(pool.total_count, 1));
    return {name,
            std::to_string(pool.live_count),
            FormatBytes(pool.live_bytes),
            FormatBytes(pool.peak_bytes),
            FormatBytes(pool.reserved_bytes),
            std::to_string(pool.total_count),
            FormatBytes(pool.total_bytes),
            FormatShare(hits),
            FormatBytes(pool.largest_free_block),
            FormatShare(pool.GetFragmentation())};
}

std::string Quote(const std::string& text) {
    std::ostringstream quoted;
    quoted << std::quoted(detail::MakePrintable(text, kUnlimited));
    return quoted.str();
}

void WriteUsage(std::ostream& json, const UsageStatistics& usage) {
    json << "\"live_bytes\":" << usage.live_bytes << ",\"live_count\":" << usage.live_count
         << ",\"peak_bytes\":" << usage.peak_bytes << ",\"total_bytes\":" << usage.total_bytes
         << ",\"total_count\":" << usage.total_count;
}

void WritePool(std::ostream& json, const PoolStatistics& pool) {
    json << '{';
    WriteUsage(json, pool);
    json << ",\"reserved_bytes\":" << pool.reserved_bytes
         << ",\"peak_reserved_bytes\":" << pool.peak_reserved_bytes
         << ",\"budget\":" << (pool.budget == kUnlimited ? "null" : std::to_string(pool.budget))
         << ",\"free_bytes\":" << pool.free_bytes
         << ",\"largest_free_block\":" << pool.largest_free_block
         << ",\"pending_bytes\":" << pool.pending_bytes << ",\"cache_hits\":" << pool.cache_hits
         << ",\"fragmentation\":" << pool.GetFragmentation()
         << ",\"graph_bytes\":" << pool.graph_bytes << '}';
}

void WritePrivatePool(std::ostream& json, const PrivatePoolStatistics& pool) {
    json << "{\"name\":" << Quote(pool.name) << ',';
    WriteUsage(json, pool);
    json << ",\"reserved_bytes\":" << pool.reserved_bytes
         << ",\"peak_reserved_bytes\":" << pool.peak_reserved_bytes
         << ",\"host_bytes\":" << pool.host_bytes << ",\"suspended_bytes\":" << pool.suspended_bytes
         << ",\"suspended\":" << (pool.suspended ? Quote(ToString(*pool.suspended)) : "null")
         << '}';
}

std::string FormatPrivatePools(const std::vector<PrivatePoolStatistics>& pools) {
    detail::Table table(
        {"Pool", "Blocks", "Current", "Peak", "On the device", "On the host", "Suspended"});
    for (const PrivatePoolStatistics& pool : pools) {
        table.Add({detail::MakePrintable(pool.name), std::to_string(pool.live_count),
                   FormatBytes(pool.live_bytes), FormatBytes(pool.peak_bytes),
                   FormatBytes(pool.reserved_bytes), FormatBytes(pool.host_bytes),
                   pool.suspended ? ToString(*pool.suspended) : "no"});
    }
    return table.Format();
}

}  // namespace

std::string ToString(const MemoryStatistics& statistics) {
    detail::Table types({"Type", "Blocks", "Current", "Peak", "Reserved", "Allocations", "Total",
                         "Cache hits", "Largest free", "Fragmented"});
    for (const MemoryType type : kMemoryTypes) {
        const PoolStatistics& pool = statistics.types[type];
        if (pool.peak_reserved_bytes != 0) types.Add(MakeRow(ToString(type), pool));
    }
    types.Add(MakeRow("All", statistics.total));
    std::string text = "Memory on " + statistics.device + "\n" + types.Format();

    if (statistics.total.graph_bytes != 0) {
        text += "Kept for graphs: " + FormatBytes(statistics.total.graph_bytes) + "\n";
    }
    if (!statistics.pools.empty()) text += "\n" + FormatPrivatePools(statistics.pools);
    if (!statistics.tags.empty()) {
        detail::Table tags({"Tag", "Blocks", "Current", "Peak", "Allocations", "Total", "Copied"});
        for (const TagStatistics& tag : statistics.tags) {
            tags.Add({detail::MakePrintable(tag.tag), std::to_string(tag.live_count),
                      FormatBytes(tag.live_bytes), FormatBytes(tag.peak_bytes),
                      std::to_string(tag.total_count), FormatBytes(tag.total_bytes),
                      FormatBytes(tag.copied_bytes)});
        }
        text += "\n" + tags.Format();
    }
    std::string copied;
    for (const CopiedBytes& copy : statistics.copies) {
        if (copy.bytes == 0) continue;
        copied += (copied.empty() ? "Copied: " : ", ") + FormatBytes(copy.bytes) + " " + copy.route;
    }
    return copied.empty() ? text : text + copied + "\n";
}

std::string ToJson(const MemoryStatistics& statistics) {
    std::ostringstream json;
    json.imbue(std::locale::classic());
    json << "{\"device\":" << Quote(statistics.device) << ",\"total\":";
    WritePool(json, statistics.total);
    json << ",\"types\":{";
    for (const MemoryType type : kMemoryTypes) {
        json << (type == kMemoryTypes.front() ? "" : ",") << Quote(ToString(type)) << ':';
        WritePool(json, statistics.types[type]);
    }
    json << "},\"tags\":[";
    for (const TagStatistics& tag : statistics.tags) {
        json << (&tag == statistics.tags.data() ? "" : ",") << "{\"tag\":" << Quote(tag.tag) << ',';
        WriteUsage(json, tag);
        json << ",\"copied_bytes\":" << tag.copied_bytes << '}';
    }
    json << "],\"pools\":[";
    for (const PrivatePoolStatistics& pool : statistics.pools) {
        json << (&pool == statistics.pools.data() ? "" : ",");
        WritePrivatePool(json, pool);
    }
    json << "],\"copies\":{";
    for (const CopiedBytes& copy : statistics.copies) {
        json << (&copy == statistics.copies.data() ? "" : ",") << Quote(copy.route) << ':'
             << copy.bytes;
    }
    json << "},\"staging_bytes\":" << statistics.staging_bytes << '}';
    return json.str();
}

void detail::PrintText(const std::string& text) {
    std::cout << text << std::flush;
}

}  // namespace drv_gpu_lib
