#include "backends/opencl/shaped_copies.hpp"

#include <algorithm>
#include <array>

#include "DrvGPU/core/errors.hpp"
#include "backends/opencl/queue.hpp"

namespace drv_gpu_lib::detail {

bool ClShapedCopies::CopyPitched(IQueue& queue, const Region& dst, Pitch dst_pitch,
                                 const Region& src, Pitch src_pitch, Extent extent) {
    if (dst.space == Space::Managed || src.space == Space::Managed) return false;
    if (extent.depth == 1) {
        dst_pitch.slice = 0;
        src_pitch.slice = 0;
    }
    if (dst_pitch.slice % dst_pitch.row != 0 || src_pitch.slice % src_pitch.row != 0) return false;

    const ClApi& api = shaped_context_->GetApi();
    const std::array<std::size_t, 3> box = {extent.width, extent.height, extent.depth};
    const std::array<std::size_t, 3> zero{};
    const std::array<std::size_t, 3> to = {dst.offset, 0, 0};
    const std::array<std::size_t, 3> from = {src.offset, 0, 0};
    const cl_int result = dynamic_cast<ClQueue&>(queue).TryInOrder([&](cl_command_queue native) {
        if (src.OnHost()) {
            return api.EnqueueWriteBufferRect(native, AsClMem(dst), CL_FALSE, to.data(),
                                              zero.data(), box.data(), dst_pitch.row,
                                              dst_pitch.slice, src_pitch.row, src_pitch.slice,
                                              src.Address(), 0, nullptr, nullptr);
        }
        if (dst.OnHost()) {
            return api.EnqueueReadBufferRect(native, AsClMem(src), CL_FALSE, from.data(),
                                             zero.data(), box.data(), src_pitch.row,
                                             src_pitch.slice, dst_pitch.row, dst_pitch.slice,
                                             dst.Address(), 0, nullptr, nullptr);
        }
        return api.EnqueueCopyBufferRect(native, AsClMem(src), AsClMem(dst), from.data(), to.data(),
                                         box.data(), src_pitch.row, src_pitch.slice, dst_pitch.row,
                                         dst_pitch.slice, 0, nullptr, nullptr);
    });
    // Unequal pitches in one buffer, a last row without its padding, a buffer that bars the host.
    if (result == CL_INVALID_VALUE || result == CL_INVALID_OPERATION ||
        result == CL_MEM_COPY_OVERLAP) {
        return false;
    }
    shaped_context_->Check(result, "a rectangular copy", box[0] * box[1] * box[2]);
    return true;
}

std::size_t ClShapedCopies::MeasureImage(void* image, ImageBox& box) {
    const ClApi& api = shaped_context_->GetApi();
    auto* const handle = static_cast<cl_mem>(image);
    if (handle == nullptr) throw InvalidArgument("the image is null");
    const auto type = QueryCl<cl_mem_object_type>(api.GetMemObjectInfo, handle, CL_MEM_TYPE,
                                                  "clGetMemObjectInfo");
    if (type == CL_MEM_OBJECT_BUFFER) throw InvalidArgument("the cl_mem is a buffer, not an image");
    if (QueryCl<cl_context>(api.GetMemObjectInfo, handle, CL_MEM_CONTEXT, "clGetMemObjectInfo") !=
        shaped_context_->GetContext()) {
        throw InvalidArgument("the image belongs to another context than the buffer");
    }
    const auto property = [&](cl_uint what) {
        return std::max<std::size_t>(
            1, QueryCl<std::size_t>(api.GetImageInfo, handle, what, "clGetImageInfo"));
    };
    const std::array<std::size_t, 3> limits = {
        property(CL_IMAGE_WIDTH),
        property(type == CL_MEM_OBJECT_IMAGE1D_ARRAY ? CL_IMAGE_ARRAY_SIZE : CL_IMAGE_HEIGHT),
        property(type == CL_MEM_OBJECT_IMAGE2D_ARRAY ? CL_IMAGE_ARRAY_SIZE : CL_IMAGE_DEPTH)};
    std::size_t bytes = property(CL_IMAGE_ELEMENT_SIZE);
    for (std::size_t axis = 0; axis < limits.size(); ++axis) {
        const std::size_t origin = box.origin.at(axis);
        std::size_t& size = box.size.at(axis);
        if (origin >= limits.at(axis) || size > limits.at(axis) - origin) {
            throw InvalidArgument("the box leaves the image, which has " +
                                  std::to_string(limits.at(axis)) + " pixels along axis " +
                                  std::to_string(axis));
        }
        if (size == 0) size = limits.at(axis) - origin;
        bytes *= size;
    }
    return bytes;
}

void ClShapedCopies::CopyImage(IQueue& queue, void* image, const ImageBox& box,
                               const Region& pixels, bool to_image) {
    const ClApi& api = shaped_context_->GetApi();
    auto* const handle = static_cast<cl_mem>(image);
    const std::size_t* const origin = box.origin.data();
    const std::size_t* const size = box.size.data();
    dynamic_cast<ClQueue&>(queue).InOrder("an image copy", 0, [&](cl_command_queue native) {
        if (pixels.OnHost()) {
            return to_image ? api.EnqueueWriteImage(native, handle, CL_FALSE, origin, size, 0, 0,
                                                    pixels.Address(), 0, nullptr, nullptr)
                            : api.EnqueueReadImage(native, handle, CL_FALSE, origin, size, 0, 0,
                                                   pixels.Address(), 0, nullptr, nullptr);
        }
        return to_image
                   ? api.EnqueueCopyBufferToImage(native, AsClMem(pixels), handle, pixels.offset,
                                                  origin, size, 0, nullptr, nullptr)
                   : api.EnqueueCopyImageToBuffer(native, handle, AsClMem(pixels), origin, size,
                                                  pixels.offset, 0, nullptr, nullptr);
    });
}

}  // namespace drv_gpu_lib::detail
