#pragma once

#include <iostream>
#include <stdexcept>
#include <string>

#include "DrvGPU/drv_gpu.hpp"

namespace example {

inline void Check(bool holds, const std::string& claim) {
    if (!holds) throw std::runtime_error("wrong result: it is not true that " + claim);
}

/// Gives the exit code: 0, 77 if the machine lacks something that the example needs, or 1.
template <typename Body>
int Run(Body body) {
    try {
        body();
        return 0;
    } catch (const drv_gpu_lib::Unsupported& error) {
        std::cerr << "skipped: " << error.what() << '\n';
        return 77;
    } catch (const std::exception& error) {
        std::cerr << error.what() << '\n';
        return 1;
    }
}

}  // namespace example
