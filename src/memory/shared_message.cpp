#include "src/memory/shared_message.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#include "src/order/neighbours.hpp"

namespace drv_gpu_lib::detail {
namespace {

constexpr std::array<char, 8> kMessageMagic = {'D', 'r', 'v', 'G', 'P', 'U', '\r', '\n'};
constexpr std::uint32_t kMessageVersion = 1;

/// Both ends are on one machine, so numbers are in its own byte order.
struct WireMessage {
    std::array<char, 8> magic;
    std::uint32_t version;
    std::uint16_t subject;
    std::uint16_t kind;
    std::uint64_t size;
    std::uint64_t pages_size;
    std::array<char, 72> device;
    IpcHandle handle;
    std::uint64_t checksum;
};
static_assert(sizeof(WireMessage) == sizeof(SharedHandle::bytes) &&
              std::has_unique_object_representations_v<WireMessage>);

void RequireInMessage(bool holds, const std::string& fault) {
    if (!holds) throw InvalidArgument("the shared handle " + fault);
}

}  // namespace

std::uint64_t SumMessage(const SharedHandle& handle) noexcept {
    std::uint64_t sum = 0xCBF29CE484222325U;
    for (std::size_t i = 0; i < offsetof(WireMessage, checksum); ++i)
        sum = (sum ^ handle.bytes[i]) * 0x100000001B3U;
    return sum;
}

std::string NameSharedDevice(const DeviceInfo& device) {
    const std::string address = GetPciAddress(device);
    return (address.empty() ? device.name : "PCI " + address)
        .substr(0, sizeof(WireMessage::device) - 1);
}

SharedHandle EncodeMessage(const SharedMessage& message) {
    WireMessage wire{kMessageMagic,
                     kMessageVersion,
                     static_cast<std::uint16_t>(message.subject),
                     static_cast<std::uint16_t>(message.pages.kind),
                     message.size,
                     message.pages.size,
                     {},
                     message.pages.handle,
                     0};
    message.device.copy(wire.device.data(), wire.device.size() - 1);
    SharedHandle handle{{}, message.pages.descriptor};
    std::memcpy(handle.bytes.data(), &wire, sizeof wire);
    const std::uint64_t checksum = SumMessage(handle);
    std::memcpy(&handle.bytes[offsetof(WireMessage, checksum)], &checksum, sizeof checksum);
    return handle;
}

SharedMessage DecodeMessage(const SharedHandle& handle, std::size_t bytes,
                            SharedMessage::Subject subject) {
    WireMessage wire{};
    std::memcpy(&wire, handle.bytes.data(), sizeof wire);
    RequireInMessage(
        std::memcmp(&wire.magic, &kMessageMagic, std::min(bytes, sizeof wire.magic)) == 0,
        "is not one of DrvGPU");
    // Another version may have another length.
    if (bytes >= offsetof(WireMessage, subject) && wire.version != kMessageVersion) {
        throw Unsupported("the shared handle has version " + std::to_string(wire.version) +
                          ", and this DrvGPU reads version " + std::to_string(kMessageVersion));
    }
    RequireInMessage(bytes == sizeof wire, "was cut after " + std::to_string(bytes) + " of its " +
                                               std::to_string(sizeof wire) + " bytes");
    const auto kind = static_cast<SharedKind>(wire.kind);
    RequireInMessage(wire.checksum == SumMessage(handle) && wire.device.back() == 0 &&
                         wire.kind >= static_cast<std::uint16_t>(SharedKind::Host) &&
                         wire.kind <= static_cast<std::uint16_t>(SharedKind::Hip),
                     "is garbled");
    const bool is_buffer = subject == SharedMessage::Subject::Buffer;
    RequireInMessage(wire.subject == static_cast<std::uint16_t>(subject),
                     is_buffer ? "is not that of a buffer" : "is not that of an event");
    RequireInMessage(wire.size <= wire.pages_size && wire.pages_size <= kLargestRequest &&
                         (wire.size != 0) == (is_buffer && wire.pages_size != 0),
                     "has a size of " + std::to_string(wire.size) + " bytes for pages of " +
                         std::to_string(wire.pages_size));
    return {subject,
            {kind, wire.pages_size, handle.descriptor, wire.handle},
            wire.size,
            wire.device.data()};
}

}  // namespace drv_gpu_lib::detail
