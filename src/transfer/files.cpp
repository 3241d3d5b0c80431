#include "src/transfer/copy_team.hpp"
#include "src/transfer/pump.hpp"
#include "src/transfer/routing.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// `access(offset, memory, size)` reads or writes a part of the file.
void Transfer(const Channel& channel, Direction direction, const Endpoint& end, std::size_t bytes,
              const std::function<void(std::size_t, std::byte*, std::size_t)>& access) {
    if (end.region.OnHost()) {
        Drain(channel);
        RunInParallel(bytes, [&](std::size_t at, std::size_t size) {
            access(at, end.region.Address() + at, size);
        });
        Count(channel, Route::Host, bytes);
        return;
    }
    const bool upload = direction == Direction::Upload;
    const auto device_side = [&](std::size_t at, const Region& staging, std::size_t size) {
        channel.stream->GetQueue().Copy(upload ? end.region + at : staging,
                                        upload ? staging : end.region + at, size);
    };
    const bool pinned = Pump(channel, {direction, bytes, access, device_side});
    Count(channel, pinned ? Route::Staged : Route::Direct, bytes);
}

}  // namespace

void EnqueueRead(const Channel& channel, const Endpoint& dst, const File& file, std::size_t offset,
                 std::size_t bytes) {
    Transfer(channel, Direction::Upload, dst, bytes,
             [&](std::size_t at, std::byte* memory, std::size_t size) {
                 file.Read(memory, size, offset + at);
             });
}

void WriteToFile(const Channel& channel, const File& file, const Endpoint& src, std::size_t bytes) {
    Transfer(
        channel, Direction::Download, src, bytes,
        [&](std::size_t at, std::byte* memory, std::size_t size) { file.Write(memory, size, at); });
}

}  // namespace drv_gpu_lib::detail
