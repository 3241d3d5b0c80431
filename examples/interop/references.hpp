#pragma once

#include <CL/cl.h>

#include <chrono>
#include <thread>

namespace example {

/// A driver may hold a reference of its own for a moment after a command has finished.
inline bool EndsWithOneReference(cl_mem buffer) {
    cl_uint count = 0;
    for (int i = 0; i < 1000 && count != 1; ++i) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
        clGetMemObjectInfo(buffer, CL_MEM_REFERENCE_COUNT, sizeof count, &count, nullptr);
    }
    return count == 1;
}

}  // namespace example
