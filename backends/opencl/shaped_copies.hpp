#pragma once

#include <memory>
#include <utility>

#include "DrvGPU/core/abilities.hpp"
#include "backends/opencl/context.hpp"

namespace drv_gpu_lib::detail {

/// Copies of boxes: between buffers and the host, and to and from images.
class ClShapedCopies : public IPitchedCopy, public IImageCopy {
public:
    explicit ClShapedCopies(std::shared_ptr<ClContext> context) noexcept
        : shaped_context_(std::move(context)) {}

    bool CopyPitched(IQueue& queue, const Region& dst, Pitch dst_pitch, const Region& src,
                     Pitch src_pitch, Extent extent) override;
    std::size_t MeasureImage(void* image, ImageBox& box) override;
    void CopyImage(IQueue& queue, void* image, const ImageBox& box, const Region& pixels,
                   bool to_image) override;

private:
    /// `region` as this driver takes it in a copy of a box.
    [[nodiscard]] Region Adapt(const Region& region) const;

    std::shared_ptr<ClContext> shaped_context_;
};

}  // namespace drv_gpu_lib::detail
