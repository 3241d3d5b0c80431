#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "backends/opencl/api.hpp"

// The installed OpenCL driver behind a checker of the rules that PoCL lets pass: no command on
// mapped memory, no poll or foreign wait without a flush, and no release without a reference.
// Every call can also be failed through FaultPlan.

namespace drv_gpu_lib::test::strict_cl {

enum class SvmLevel : std::uint8_t { Native, Coarse, Absent };

[[nodiscard]] detail::ClApi GetApi(SvmLevel level);

/// A kernel is about to use this cl_mem or SVM address.
void NoteKernelArgument(const void* memory);

/// The rules broken since the last call.
[[nodiscard]] std::vector<std::string> TakeViolations();

/// The references that are held through the table.
[[nodiscard]] std::size_t CountBuffers();
[[nodiscard]] std::size_t CountHandles();

}  // namespace drv_gpu_lib::test::strict_cl
