#pragma once

// MemoryType and MemoryFlags. They are defined in core/, because the backends need them too.
#include "DrvGPU/core/memory_kinds.hpp"  // IWYU pragma: export
