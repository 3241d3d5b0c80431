#pragma once

// What nvcc provides to every CUDA source, for reading one as host C++.
#include <cuda_runtime.h>
#include <device_launch_parameters.h>
