#include "DrvGPU/version.hpp"

const char* drv_gpu_lib::GetVersion() noexcept {
    return DRVGPU_VERSION_TEXT;
}
