#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace drv_gpu_lib {

/// The ways a copy can take.
enum class Route : std::uint8_t {
    Host,      ///< Both ends on the host.
    Direct,    ///< Between host and device, by the driver alone.
    Staged,    ///< Between host and device, through threads and pinned staging.
    OnDevice,  ///< Within a device.
    Peer,      ///< Between two devices, by their driver.
    Relayed,   ///< Between two devices, through the host.
};

inline constexpr std::array<Route, 6> kRoutes = {Route::Host,     Route::Direct, Route::Staged,
                                                 Route::OnDevice, Route::Peer,   Route::Relayed};

[[nodiscard]] constexpr const char* ToString(Route route) noexcept {
    constexpr std::array<const char*, 6> kNames = {"host",      "direct", "staged",
                                                   "on_device", "peer",   "relayed"};
    return kNames[static_cast<std::size_t>(route)];
}

}  // namespace drv_gpu_lib
