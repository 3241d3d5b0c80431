#pragma once

// A stand-in for libhsa-runtime64, the one library through which AMD's HIP and OpenCL reach the
// hardware. Preloaded, it lets them run on two pretended gfx1030s whose memory is the host's. A
// call that it lacks goes to the real library, which was never started and refuses it.

#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>

#include <array>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

namespace drv_gpu_lib::test::hsa {

inline constexpr hsa_agent_t kCpu{1};
inline constexpr std::array<hsa_agent_t, 2> kGpus{{{2}, {3}}};
inline constexpr std::size_t kDeviceBytes = std::size_t{16} << 30U;

[[nodiscard]] std::size_t GetFreeBytes(hsa_agent_t gpu);

/// The runtime's threads go on during exit, so no state is ever destroyed.
template <typename T>
[[nodiscard]] T& Immortal() {
    static auto* const object = new T;
    return *object;
}

template <typename T>
[[nodiscard]] T* FromHandle(std::uint64_t handle) noexcept {
    return reinterpret_cast<T*>(handle);
}
[[nodiscard]] inline std::uint64_t ToHandle(const void* object) noexcept {
    return reinterpret_cast<std::uint64_t>(object);
}

/// Under ROCm 5, pinned memory has another address on the device: the host's, with this bit set.
inline constexpr std::uint64_t kPinnedAlias = std::uint64_t{1} << 56U;

/// The host's address for one that the device uses.
template <typename T>
[[nodiscard]] T* OnHost(T* address) noexcept {
    return FromHandle<T>(ToHandle(address) & ~kPinnedAlias);
}
inline void Move(void* dst, const void* src, std::size_t bytes) noexcept {
    std::memmove(OnHost(dst), OnHost(src), bytes);
}

/// Answers a query for an attribute.
template <typename T>
hsa_status_t Put(void* out, const T& value) noexcept {
    std::memcpy(out, &value, sizeof value);
    return HSA_STATUS_SUCCESS;
}

/// Ends the process, for what the hardware would fault on and what the stand-in cannot do.
[[noreturn]] void Fail(const std::string& reason);

/// In nanoseconds, which are the device's ticks.
[[nodiscard]] std::uint64_t GetTime() noexcept;

/// Blocks until `ready`, which depends only on signals, or for `most`. Returns `ready`.
bool WaitUntil(const std::function<bool()>& ready,
               std::chrono::nanoseconds most = std::chrono::hours(24));
[[nodiscard]] hsa_signal_value_t Load(hsa_signal_t signal) noexcept;
[[nodiscard]] bool Holds(hsa_signal_condition_t condition, hsa_signal_value_t value,
                         hsa_signal_value_t compared) noexcept;
/// Notes when the work that began at `start` ended, and lowers its signal, if it has one.
void Complete(hsa_signal_t signal, std::uint64_t start);

/// Has the copy engine do `work` once all `after` are 0.
hsa_status_t Schedule(std::uint32_t count, const hsa_signal_t* after, hsa_signal_t done,
                      std::function<void()> work);

template <typename Arguments>
[[nodiscard]] Arguments Read(const void* arguments) noexcept {
    Arguments read{};
    std::memcpy(&read, arguments, sizeof read);
    return read;
}

/// Does on the host what a kernel would, if it is one that the runtime copies or fills with.
void RunKernel(const hsa_kernel_dispatch_packet_t& packet);
/// The same for the kernels of tests/support/test_kernels.cpp. False for any other.
[[nodiscard]] bool RunTestKernel(const std::string& name, const void* arguments);

struct Box {
    std::byte* start;
    std::size_t row_pitch;
    std::size_t slice_pitch;
};
void CopyBox(const Box& dst, const Box& src, std::size_t width, std::size_t height,
             std::size_t depth);

}  // namespace drv_gpu_lib::test::hsa
