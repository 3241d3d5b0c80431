#pragma once

#include <cstddef>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/core/stream.hpp"
#include "DrvGPU/detail/system/api.hpp"
#include "DrvGPU/memory/place.hpp"
#include "DrvGPU/transfer/transfer_options.hpp"

// Copies between any two places: host memory, and buffers of every type, device, backend and class.
//
// All ranges are checked before a byte moves, and failures throw. A blocking call runs after all
// work on the streams of its buffers, and is complete on return. An asynchronous one runs in order
// on `stream`, which it takes its buffers for as IMemoryBuffer::Data does; a failure of the device
// surfaces at the event's Wait.
//
// Only device and pinned memory is copied truly asynchronously. Before the call returns, a pageable
// source has been read, and a pageable destination is complete; so is a copy with both ends on the
// host, through the host between devices, or with a buffer class of your own.

namespace drv_gpu_lib {

/// Ranges may overlap, as for memmove.
DRVGPU_API void Copy(const Destination& dst, const Source& src, std::size_t bytes);
DRVGPU_API Event CopyAsync(const Destination& dst, const Source& src, std::size_t bytes,
                           StreamRef stream = {});

/// A box of bytes, in 2 or 3 dimensions. The padding between rows is left as it is.
struct PitchedCopy {
    Destination dst;
    Pitch dst_pitch;
    Source src;
    Pitch src_pitch;
    Extent extent;
};

DRVGPU_API void Copy(const PitchedCopy& box);
DRVGPU_API Event CopyAsync(const PitchedCopy& box, StreamRef stream = {});

struct CopyItem {
    Destination dst;
    Source src;
    std::size_t bytes = 0;
};

/// Many copies at the cost of few: a kernel scatters or gathers the small pieces. They run in no
/// particular order, so no item may write what another reads or writes. A plain pointer to host
/// memory counts as pageable here.
DRVGPU_API void CopyBatch(const std::vector<CopyItem>& items);
DRVGPU_API Event CopyBatchAsync(const std::vector<CopyItem>& items, StreamRef stream = {});

namespace detail {

/// Whether T, like a string_view or a span and unlike a std::array, has its elements elsewhere.
template <typename T, typename = void>
inline constexpr bool kIsView = false;
template <typename T>
inline constexpr bool kIsView<T, std::void_t<decltype(std::declval<const T&>().data())>> =
    !std::is_aggregate_v<T>;

}  // namespace detail

/// The bytes that a fill repeats: those of the value's own type, so 1.0 is not 1.0F. It refers to
/// them, and does not copy them.
struct Pattern {
    Pattern(const void* bytes, std::size_t count) noexcept : data(bytes), size(count) {}
    template <typename T>
    Pattern(const T& value) noexcept  // NOLINT(google-explicit-constructor): Fill(buffer, n, 1.0F)
        : data(&value), size(sizeof(T)) {
        static_assert(std::is_trivially_copyable_v<T> && !std::is_pointer_v<T> &&
                          !detail::kIsView<T> &&
                          !(std::is_array_v<T> && std::is_same_v<std::remove_extent_t<T>, char>),
                      "a pattern is a plain value, or a pointer and a size");
    }

    const void* data;
    std::size_t size;
};

/// `bytes` must be a multiple of the pattern's size, which may be any.
DRVGPU_API void Fill(const Destination& dst, std::size_t bytes, Pattern pattern);
DRVGPU_API Event FillAsync(const Destination& dst, std::size_t bytes, Pattern pattern,
                           StreamRef stream = {});

struct FileRange {
    std::size_t offset = 0;
    /// kUnlimited means up to the end of the file.
    std::size_t bytes = kUnlimited;
};

/// Reads a regular file through pinned staging, with no whole copy on the host, and returns the
/// bytes read. A file that is missing or too short throws InvalidArgument before anything is
/// written; a failure while reading throws std::system_error. Both name the file.
DRVGPU_API std::size_t ReadFile(const Destination& dst, const std::string& path,
                                FileRange range = {});

struct FileItem {
    Destination dst;
    FileRange range;
};

/// ReadFile for many ranges, as one run through staging, and returns the sum of their bytes. Every
/// item is checked before any is written. The destinations must not overlap; the ranges may.
DRVGPU_API std::size_t ReadFileBatch(const std::vector<FileItem>& items, const std::string& path);

/// Replaces a file with `bytes` from `src`. If it fails, the old file is still there. So the name
/// of a descriptor, such as /dev/stdout, is an invalid argument.
DRVGPU_API void WriteFile(const std::string& path, const Source& src, std::size_t bytes);

}  // namespace drv_gpu_lib
