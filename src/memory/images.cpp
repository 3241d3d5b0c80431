#include "DrvGPU/memory/images.hpp"

#include <vector>

#include "DrvGPU/memory/copy.hpp"
#include "DrvGPU/memory/read_only.hpp"
#include "src/transfer/routing.hpp"

namespace drv_gpu_lib {
namespace {

std::size_t CopyImage(cl_mem image, IMemoryBuffer& pixels, ImageCopy copy, bool to_image) {
    detail::RequireRunningProcess();
    detail::Storage* const storage = detail::GetStorage(pixels);
    auto* const driver = storage == nullptr ? nullptr : storage->GetBackend().Find<IImageCopy>();
    if (driver == nullptr)
        throw InvalidArgument("an image copy needs a buffer of an OpenCL backend");
    if (!to_image) detail::RequireWritable(pixels);
    const std::size_t bytes = driver->MeasureImage(image, copy.box);
    detail::CheckRange(copy.offset, bytes, pixels.GetSize());
    const detail::Channel channel{&storage->GetBackend(),
                                  copy.queue.Resolve(storage->GetBackend())};
    storage->FinishStreams();
    storage->Acquire();

    // No command copies between an image and SVM, and drivers want offsets of whole pixels.
    Region region = storage->GetRegion() + copy.offset;
    std::vector<std::byte> relay(region.space == Space::Managed || copy.offset % 16 != 0 ? bytes
                                                                                         : 0);
    if (!relay.empty()) region = {Space::Pageable, relay.data(), 0};
    if (!relay.empty() && to_image) Copy(relay.data(), {pixels, copy.offset}, bytes);
    detail::AndDrain(channel, [&] {
        driver->CopyImage(channel.stream->GetQueue(), image, copy.box, region, to_image);
    });
    if (!relay.empty() && !to_image) Copy({pixels, copy.offset}, relay.data(), bytes);
    return bytes;
}

}  // namespace

std::size_t CopyToImage(cl_mem image, IMemoryBuffer& pixels, const ImageCopy& copy) {
    return CopyImage(image, pixels, copy, /*to_image=*/true);
}

std::size_t CopyFromImage(IMemoryBuffer& pixels, cl_mem image, const ImageCopy& copy) {
    return CopyImage(image, pixels, copy, /*to_image=*/false);
}

}  // namespace drv_gpu_lib
