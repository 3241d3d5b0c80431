#pragma once

#include <iomanip>
#include <iostream>
#include <sstream>
#include <string>

#include <nlohmann/json.hpp>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/sizes.hpp"
#include "src/diagnostics/escape.hpp"

namespace drv_gpu_lib::cli {

using Json = nlohmann::ordered_json;

/// File names and the drivers' strings need not be UTF-8.
[[nodiscard]] inline std::string Dump(const Json& json, int indent) {
    return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

inline void Print(const Json& json) {
    std::cout << Dump(json, 2) << '\n';
}

/// A JSON string, which may be a driver's, as one line that cannot steer a terminal.
[[nodiscard]] inline std::string GetLine(const Json& text) {
    return detail::MakePrintable(text.get_ref<const std::string&>(), 2000);
}

/// Three significant digits, or all that come before the point.
[[nodiscard]] inline std::string FormatNumber(double value) {
    int decimals = 0;
    for (double scaled = value; scaled < 100 && decimals < 4 && value > 0; scaled *= 10) ++decimals;
    std::ostringstream text;
    text << std::fixed << std::setprecision(decimals) << value;
    return text.str();
}

/// Progress goes to standard error, which leaves the output to the result.
inline void Announce(const std::string& step) {
    std::cerr << "measuring " << step << "...\n";
}

}  // namespace drv_gpu_lib::cli
