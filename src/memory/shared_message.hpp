#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "DrvGPU/memory/sharing.hpp"

namespace drv_gpu_lib::detail {

/// What the bytes of a SharedHandle say. docs/sharing.md has their layout.
struct SharedMessage {
    enum class Subject : std::uint8_t { Buffer = 1, Event = 2 };

    Subject subject = Subject::Buffer;
    /// For an event, only the kind and the handle.
    SharedPages pages;
    std::size_t size = 0;
    /// From NameSharedDevice.
    std::string device;
};

/// The same for a device in every process and API of one machine.
[[nodiscard]] std::string NameSharedDevice(const DeviceInfo& device);

/// FNV-1a of all that comes before the checksum, so that no driver is given a garbled handle.
[[nodiscard]] std::uint64_t SumMessage(const SharedHandle& handle) noexcept;

[[nodiscard]] SharedHandle EncodeMessage(const SharedMessage& message);
/// Only the first `bytes` of the handle have arrived. Throws InvalidArgument or Unsupported unless
/// they are a whole, consistent message about `subject`.
[[nodiscard]] SharedMessage DecodeMessage(const SharedHandle& handle, std::size_t bytes,
                                          SharedMessage::Subject subject);

}  // namespace drv_gpu_lib::detail
