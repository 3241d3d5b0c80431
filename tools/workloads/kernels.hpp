#pragma once

// The launcher lives with the examples, which must build without the rest of this repository.
#include "examples/kernels/kernels.hpp"
