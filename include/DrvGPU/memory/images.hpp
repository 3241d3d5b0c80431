#pragma once

#include <cstddef>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/detail/system/api.hpp"
#include "DrvGPU/memory/i_memory_buffer.hpp"

namespace drv_gpu_lib {

struct ImageCopy {
    /// The pixels of the image; all of them by default.
    ImageBox box{};
    /// Where they start in the buffer, in bytes. There they lie with no padding.
    std::size_t offset = 0;
    /// The queue of the image's owner. Without one, the owner must finish its work on it first.
    StreamRef queue{};
};

/// Blocking copies between one of the library's buffers, of any type, and a foreign OpenCL image in
/// the same context. They return the bytes copied, and throw InvalidArgument if the box does not
/// fit the image or the buffer.
DRVGPU_API std::size_t CopyToImage(cl_mem image, IMemoryBuffer& pixels, const ImageCopy& copy = {});
DRVGPU_API std::size_t CopyFromImage(IMemoryBuffer& pixels, cl_mem image,
                                     const ImageCopy& copy = {});

}  // namespace drv_gpu_lib
