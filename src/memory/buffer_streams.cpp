#include "DrvGPU/memory/buffer_streams.hpp"

#include "DrvGPU/detail/memory/stored_buffer.hpp"
#include "src/storage/slice.hpp"

namespace drv_gpu_lib {

void SetOwnStream(IMemoryBuffer& buffer, StreamRef stream) {
    if (detail::Storage* const storage = detail::GetStorage(buffer)) {
        storage->SetOwnStream(stream);
    } else {
        buffer.Wait();
    }
}

std::shared_ptr<IMemoryBuffer> MakeSlice(IMemoryBuffer& buffer, ByteRange range, StreamRef stream) {
    range.bytes = detail::CountBytes(range, buffer.GetSize());
    if (range.bytes == 0) throw InvalidArgument("a slice needs 1 byte or more");
    detail::Storage* const whole = detail::GetStorage(buffer);
    if (whole == nullptr) {
        throw Unsupported(
            "the streams of the application's buffer class are unknown: wrap its memory in an "
            "adapter, and slice that");
    }
    return std::make_shared<detail::StoredBuffer>(
        detail::MakeSliceStorage(*whole, range.offset, range.bytes, stream));
}

}  // namespace drv_gpu_lib
