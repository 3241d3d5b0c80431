#include "tools/cli/bench_profile.hpp"

#include <algorithm>
#include <charconv>
#include <optional>

#include "src/diagnostics/escape.hpp"
#include "src/diagnostics/table.hpp"
#include "src/system/text.hpp"
#include "tools/profile/profile.hpp"

namespace drv_gpu_lib::cli {
namespace {

Json MeasureGroup(tools::Profiler& profiler, const tools::ProfileGroup& group) {
    Announce("the profile: " + group.title);
    Json rows = Json::array();
    for (const tools::ProfileCase& one : group.cases) {
        const tools::Measurement measurement = one.run(profiler);
        rows.push_back({{"name", one.name},
                        {"size", one.size == 0 ? Json() : Json(one.size)},
                        {"value", group.GetValue(measurement)},
                        {"seconds", measurement.seconds}});
    }
    return {{"title", group.title}, {"unit", group.GetUnitName()}, {"results", rows}};
}

double GetBest(const Json& group) {
    double best = 0;
    for (const Json& row : group.at("results"))
        best = std::max(best, row.at("value").get<double>());
    return best;
}

Json MakeRoofline(const Json& groups, const std::vector<UserKernel>& kernels) {
    // Each case of occupancy reads the largest array, so none is served by a cache.
    const double bandwidth = GetBest(groups.at("occupancy"));
    const double arithmetic = GetBest(groups.at("arithmetic"));
    Json placed = Json::array();
    for (const UserKernel& kernel : kernels) {
        const double intensity = kernel.flops / kernel.bytes;
        const double rate = kernel.flops / kernel.seconds / 1e9;
        const double roof = std::min(arithmetic, intensity * bandwidth);
        placed.push_back({{"name", kernel.name},
                          {"flop_per_byte", intensity},
                          {"gflop_per_s", rate},
                          {"roof_gflop_per_s", roof},
                          {"share_of_roof", rate / roof},
                          {"bound", roof < arithmetic ? "memory" : "compute"}});
    }
    return {{"gb_per_s", bandwidth},
            {"gflop_per_s", arithmetic},
            {"ridge_flop_per_byte", arithmetic / bandwidth},
            {"kernels", placed}};
}

/// Within these bounds no quotient of two overflows.
std::optional<double> ParseQuantity(std::string_view text) {
    if (text.substr(0, 1) == "+") text.remove_prefix(1);
    double value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    const bool whole = error == std::errc() && end == text.data() + text.size();
    return whole && value >= 1e-30 && value <= 1e30 ? std::optional(value) : std::nullopt;
}

}  // namespace

UserKernel ParseUserKernel(const std::string& text) {
    const std::string usage = "--kernel " + detail::QuoteForMessage(text) +
                              ": expected NAME:FLOPS:BYTES:SECONDS, such as saxpy:2e9:12e9:0.005";
    std::string rest = text;
    const auto take_last = [&](const std::string& field) {
        const std::size_t colon = rest.rfind(':');
        if (colon == std::string::npos || colon == 0) throw InvalidArgument(usage);
        const std::optional<double> value =
            ParseQuantity(detail::TrimSpace(std::string_view(rest).substr(colon + 1)));
        rest.resize(colon);
        if (!value)
            throw InvalidArgument(usage + "; " + field + " is not a number from 1e-30 to 1e30");
        return *value;
    };
    UserKernel kernel;
    kernel.seconds = take_last("SECONDS");
    kernel.bytes = take_last("BYTES");
    kernel.flops = take_last("FLOPS");
    kernel.name = detail::MakePrintable(rest, 60);
    return kernel;
}

Json MeasureProfile(IBackend& backend, std::size_t room, const std::vector<UserKernel>& kernels) {
    std::unique_ptr<tools::Profiler> profiler;
    try {
        profiler = std::make_unique<tools::Profiler>(
            backend, tools::ProfileScale::For(backend.GetDeviceInfo(), room));
    } catch (const Unsupported& error) {
        if (!kernels.empty()) std::cerr << "warning: there is no roofline to place --kernel on\n";
        return {{"skipped", error.what()}};
    }
    Json groups = Json::object();
    for (const tools::ProfileGroup& group : tools::ListProfile(profiler->GetScale()))
        groups[group.key] = MeasureGroup(*profiler, group);
    return {{"groups", groups}, {"roofline", MakeRoofline(groups, kernels)}};
}

void PrintProfile(const Json& profile) {
    if (profile.contains("skipped")) {
        std::cout << "\nThe profile was skipped: " << profile.at("skipped").get<std::string>()
                  << '\n';
        return;
    }
    for (const Json& group : profile.at("groups")) {
        detail::Table table(
            {group.at("title").get<std::string>(), group.at("unit").get<std::string>()});
        for (const Json& row : group.at("results"))
            table.Add({row.at("name").get<std::string>(), FormatNumber(row.at("value"))});
        std::cout << '\n' << table.Format();
    }
    const Json& roofline = profile.at("roofline");
    std::cout << "\nRoofline: " << FormatNumber(roofline.at("gb_per_s")) << " GB/s and "
              << FormatNumber(roofline.at("gflop_per_s")) << " GFLOP/s meet at "
              << FormatNumber(roofline.at("ridge_flop_per_byte")) << " FLOP a byte\n";
    if (roofline.at("kernels").empty()) return;
    detail::Table table({"Kernel", "FLOP a byte", "GFLOP/s", "of the roof", "bound by"});
    for (const Json& kernel : roofline.at("kernels")) {
        table.Add({kernel.at("name"), FormatNumber(kernel.at("flop_per_byte")),
                   FormatNumber(kernel.at("gflop_per_s")),
                   FormatNumber(100 * kernel.at("share_of_roof").get<double>()) + "%",
                   kernel.at("bound")});
    }
    std::cout << table.Format();
}

}  // namespace drv_gpu_lib::cli
