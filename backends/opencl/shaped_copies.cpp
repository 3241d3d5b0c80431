#include "backends/opencl/shaped_copies.hpp"

#include <algorithm>
#include <array>

#include "DrvGPU/core/errors.hpp"
#include "backends/opencl/queue.hpp"

namespace drv_gpu_lib::detail {

Region ClShapedCopies::Adapt(const Region& region) const {
    const bool rename = region.space == Space::Device && shaped_context_->NeedsRootsForBoxes();
    return rename ? shaped_context_->GetRoot(region) : region;
}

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
    const Region target = Adapt(dst);
    const Region source = Adapt(src);
    const std::array<std::size_t, 3> to = {target.offset, 0, 0};
    const std::array<std::size_t, 3> from = {source.offset, 0, 0};
    const cl_int result = dynamic_cast<ClQueue&>(queue).TryInOrder([&](cl_command_queue native) {
        if (src.OnHost()) {
            return api.EnqueueWriteBufferRect(native, AsClMem(target), CL_FALSE, to.data(),
                                              zero.data(), box.data(), dst_pitch.row,
                                              dst_pitch.slice, src_pitch.row, src_pitch.slice,
                                              src.Address(), 0, nullptr, nullptr);
        }
        if (dst.OnHost()) {
            return api.EnqueueReadBufferRect(native, AsClMem(source), CL_FALSE, from.data(),
                                             zero.data(), box.data(), src_pitch.row,
                                             src_pitch.slice, dst_pitch.row, dst_pitch.slice,
                                             dst.Address(), 0, nullptr, nullptr);
        }
        return api.EnqueueCopyBufferRect(native, AsClMem(source), AsClMem(target), from.data(),
                                         to.data(), box.data(), src_pitch.row, src_pitch.slice,
                                         dst_pitch.row, dst_pitch.slice, 0, nullptr, nullptr);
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
    const auto enqueue = [&](const Region& end) {
        return dynamic_cast<ClQueue&>(queue).TryInOrder([&](cl_command_queue native) {
            if (end.OnHost()) {
                return to_image ? api.EnqueueWriteImage(native, handle, CL_FALSE, origin, size, 0,
                                                        0, end.Address(), 0, nullptr, nullptr)
                                : api.EnqueueReadImage(native, handle, CL_FALSE, origin, size, 0, 0,
                                                       end.Address(), 0, nullptr, nullptr);
            }
            return to_image ? api.EnqueueCopyBufferToImage(native, AsClMem(end), handle, end.offset,
                                                           origin, size, 0, nullptr, nullptr)
                            : api.EnqueueCopyImageToBuffer(native, handle, AsClMem(end), origin,
                                                           size, end.offset, 0, nullptr, nullptr);
        });
    };
    const cl_int result = enqueue(Adapt(pixels));
    if (result != CL_INVALID_OPERATION || !pixels.OnHost()) {
        shaped_context_->Check(result, "an image copy");
        return;
    }
    // The image may bar the host. Copies with a buffer ignore that.
    ImageBox same = box;
    const std::size_t bytes = MeasureImage(image, same);
    const ClRef<cl_mem> relay = shaped_context_->CreateBuffer(bytes);
    const Region middle{Space::Device, relay.get(), 0};
    if (to_image) queue.Copy(middle, pixels, bytes);
    shaped_context_->Check(enqueue(middle), "an image copy", bytes);
    if (!to_image) queue.Copy(pixels, middle, bytes);
}

}  // namespace drv_gpu_lib::detail
