#pragma once

#include <cstdint>
#include <string>

#include "tools/cli/output.hpp"

namespace drv_gpu_lib::cli {

enum class Page : std::uint8_t { Report, Bench };

/// Throws InvalidArgument if `path` cannot name a new page. It is for use before the long work.
void CheckPagePath(const std::string& path);

/// Writes one HTML file that needs no other. Its script draws `data`, and shows each string in it
/// as text. If this fails, an older file of that name is still there.
void WritePage(const std::string& path, Page page, const Json& data);

}  // namespace drv_gpu_lib::cli
