#include "src/memory/foreign_copies.hpp"

#include "DrvGPU/memory/copy.hpp"

namespace drv_gpu_lib::detail {
namespace {

void RequireDone(bool done, const char* method) {
    if (!done) throw DeviceError(std::string(method) + " of the application's buffer class failed");
}

}  // namespace

void CopyForeign(const Destination& dst, const Operand& to, const Source& src, const Operand& from,
                 std::size_t bytes) {
    const auto is_host_pointer = [](const Operand& end) {
        return end.foreign == nullptr && end.endpoint.backend == nullptr;
    };
    if (is_host_pointer(from)) {
        RequireDone(to.foreign->CopyFromHost(from.endpoint.region.Address(), bytes, to.range.begin),
                    "CopyFromHost");
    } else if (is_host_pointer(to)) {
        RequireDone(from.foreign->CopyToHost(to.endpoint.region.Address(), bytes, from.range.begin),
                    "CopyToHost");
    } else {
        InSteps(bytes, dst.GetOffset() > src.GetOffset(),
                [&](std::size_t at, std::byte* scratch, std::size_t size) {
                    Copy(scratch, src + at, size);
                    Copy(dst + at, scratch, size);
                });
    }
}

}  // namespace drv_gpu_lib::detail
