#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "DrvGPU/core/allocation.hpp"
#include "DrvGPU/core/queue.hpp"
#include "DrvGPU/detail/system/api.hpp"

// What a backend may offer beyond IBackend. Ask with IBackend::Find, which keeps each answer in
// the slot that the interface names.

namespace drv_gpu_lib {

class IBackend;

/// Device addresses and the pages behind them, obtained apart.
class DRVGPU_API IVirtualMemory {
public:
    static constexpr std::size_t kSlot = 0;
    virtual ~IVirtualMemory() = default;

    /// The power of two that sizes and addresses are multiples of, or 0 if the device lacks this.
    [[nodiscard]] virtual std::size_t GetPageSize() const noexcept = 0;
    /// Addresses with nothing behind them. They must outlive the pages committed in them.
    [[nodiscard]] virtual Allocation ReserveAddresses(std::size_t bytes) = 0;
    /// Puts memory behind reserved addresses, until the result is released.
    [[nodiscard]] virtual Allocation CommitPages(void* address, std::size_t bytes) = 0;
    /// Whether the driver's plain copies on every other device can name the pages.
    [[nodiscard]] virtual bool IsOpenToAllDevices() const noexcept { return true; }
};

/// Host memory that can stand in for device memory at the addresses of IVirtualMemory.
class DRVGPU_API IHostPages {
public:
    static constexpr std::size_t kSlot = 14;
    virtual ~IHostPages() = default;

    /// Whole pages, at an address of their own that copies take as Device memory. Throws
    /// Unsupported if the device or its driver has none.
    [[nodiscard]] virtual Allocation CreateHostPages(std::size_t bytes) = 0;
    /// Puts all of those pages behind reserved addresses too, until the result is released.
    [[nodiscard]] virtual Allocation MapHostPages(void* address, const Allocation& pages) = 0;
};

/// Memory that someone else allocated, as the driver describes it.
struct ForeignMemory {
    /// `size` is how much of its allocation can be used from the pointer on, or kUnlimited if the
    /// driver cannot tell. `owner` holds a reference where the driver counts them.
    Allocation allocation;
    MemoryType type = MemoryType::Device;
    /// Set if the memory lies in another context: the backend that serves it.
    std::shared_ptr<IBackend> server;
};

/// Foreign memory named by an address.
class DRVGPU_API IPointerImport {
public:
    static constexpr std::size_t kSlot = 1;
    virtual ~IPointerImport() = default;

    /// `stated` is the caller's word for the type, used only where the driver cannot tell; what
    /// neither knows is Host memory. Refuses memory of another device.
    [[nodiscard]] virtual ForeignMemory ImportPointer(void* pointer, std::size_t bytes,
                                                      std::optional<MemoryType> stated) = 0;
    /// The call that gives `pointer` back to the vendor's allocator; it does not throw. Refuses
    /// what that allocator cannot free.
    [[nodiscard]] virtual std::function<void(void*)> GetDeleter(void* pointer, MemoryType type) = 0;
    /// How copies should treat a range that a caller passed as host memory.
    [[nodiscard]] virtual Space ClassifyHostRange(const void* pointer, std::size_t bytes) = 0;
};

/// Foreign memory named by a counted handle: a cl_mem.
class DRVGPU_API IHandleImport {
public:
    static constexpr std::size_t kSlot = 2;
    virtual ~IHandleImport() = default;

    /// Takes a reference of its own.
    [[nodiscard]] virtual ForeignMemory ImportHandle(void* handle) = 0;
    virtual void ReleaseHandle(void* handle) noexcept = 0;
    /// Whether the driver counts a reference to a handle of ours besides our own.
    [[nodiscard]] virtual bool IsReferenced(void* /*handle*/) { return true; }
    /// A handle of its own for a part of a buffer. `offset` is a multiple of 4096.
    [[nodiscard]] virtual Allocation CreateView(void* handle, std::size_t offset,
                                                std::size_t bytes) = 0;
    /// The same bytes, named by the outermost buffer that holds them.
    [[nodiscard]] virtual Region GetRoot(const Region& region) = 0;
};

/// Streams that can capture their work into a graph.
class DRVGPU_API IGraphCapture {
public:
    static constexpr std::size_t kSlot = 3;
    virtual ~IGraphCapture() = default;

    /// A flag that is set when the graph `queue` is capturing, and all its instances, are gone.
    /// Giving the same flag for the same graph keeps what the library holds for it small.
    [[nodiscard]] virtual std::shared_ptr<const std::atomic<bool>> WatchGraph(IQueue& queue) = 0;
};

/// Where a stream stands in the graph that it is capturing.
struct CapturePoint {
    /// The same for all streams of one capture, and for no other capture.
    std::uint64_t capture = 0;
    /// The nodes that the stream's next work will depend on.
    std::vector<void*> nodes;
};

/// The edges of a graph that is being captured. Allocation in a capture needs this, and
/// IGraphCapture.
class DRVGPU_API IGraphOrder {
public:
    static constexpr std::size_t kSlot = 13;
    virtual ~IGraphOrder() = default;

    /// Empty unless `queue` is in a capture that has not failed.
    [[nodiscard]] virtual std::optional<CapturePoint> FindCapturePoint(IQueue& queue) = 0;
    [[nodiscard]] virtual std::vector<void*> ListDependencies(void* node) = 0;
    /// Makes the next work of `queue` depend on these nodes of its capture too.
    virtual void AddDependencies(IQueue& queue, const std::vector<void*>& nodes) = 0;
};

/// The size of a box of bytes: `height` rows of `width` bytes in each of `depth` slices.
struct Extent {
    std::size_t width = 0;
    std::size_t height = 1;
    std::size_t depth = 1;
};

/// The bytes from one row to the next, and from one slice to the next. 0 means packed.
struct Pitch {
    std::size_t row = 0;
    std::size_t slice = 0;
};

/// Copies of many rows in one call.
class DRVGPU_API IPitchedCopy {
public:
    static constexpr std::size_t kSlot = 4;
    virtual ~IPitchedCopy() = default;

    /// As IQueue::Copy; no pitch is 0. Gives false, with nothing enqueued, for a shape that the
    /// driver does not take.
    [[nodiscard]] virtual bool CopyPitched(IQueue& queue, const Region& dst, Pitch dst_pitch,
                                           const Region& src, Pitch src_pitch, Extent extent) = 0;
};

struct RegionCopy {
    Region dst;
    Region src;
    std::size_t bytes = 0;
};

/// Many independent copies in one call.
class DRVGPU_API IBatchCopy {
public:
    static constexpr std::size_t kSlot = 5;
    virtual ~IBatchCopy() = default;

    /// As IQueue::Copy for each, in any order among themselves. Gives false, with nothing enqueued,
    /// if the driver cannot.
    [[nodiscard]] virtual bool CopyBatch(IQueue& queue, const std::vector<RegionCopy>& copies) = 0;
};

/// A box of pixels in an OpenCL image. A size of 0 runs to the image's edge.
struct ImageBox {
    std::array<std::size_t, 3> origin{};
    std::array<std::size_t, 3> size{};
};

/// Copies between packed pixels and a foreign image.
class DRVGPU_API IImageCopy {
public:
    static constexpr std::size_t kSlot = 6;
    virtual ~IImageCopy() = default;

    /// Checks the image and the box, fills in the sizes left at 0, and gives the box's bytes.
    [[nodiscard]] virtual std::size_t MeasureImage(void* image, ImageBox& box) = 0;
    /// `pixels` is host or Device memory.
    virtual void CopyImage(IQueue& queue, void* image, const ImageBox& box, const Region& pixels,
                           bool to_image) = 0;
};

/// A backend whose calls, and those of other libraries, act on a thread's current device.
class DRVGPU_API ICurrentDevice {
public:
    static constexpr std::size_t kSlot = 7;
    virtual ~ICurrentDevice() = default;

    /// The device is current on this thread until the result is released there.
    [[nodiscard]] virtual std::shared_ptr<void> MakeCurrent() = 0;
};

/// Copies from the memory of another device that do not pass through the host.
class DRVGPU_API IPeerCopy {
public:
    static constexpr std::size_t kSlot = 8;
    virtual ~IPeerCopy() = default;

    /// Whether this backend's queues can name the memory of `other` in a copy.
    [[nodiscard]] virtual bool CanReach(IBackend& other) = 0;
};

/// Pinning of memory that the caller allocated.
class DRVGPU_API IHostRegistration {
public:
    static constexpr std::size_t kSlot = 9;
    virtual ~IHostRegistration() = default;

    /// The range is pinned until the result is released; its pointer is the address for kernels.
    [[nodiscard]] virtual Allocation RegisterHostMemory(void* pointer, std::size_t bytes) = 0;
};

/// Where managed pages should be, or be used from.
enum class Location : std::uint8_t { Device, Host };

enum class Advice : std::uint8_t {
    ReadMostly,         ///< Each reader may keep a copy of the pages; a write drops the copies.
    PreferredLocation,  ///< The pages stay at the location while others can reach them there.
    AccessedBy,         ///< The location keeps the pages mapped wherever they are.
    Reset,              ///< Undoes all of the above.
};

/// Control over the pages of SVM and Unified memory. False means that the call did nothing.
class DRVGPU_API IMigration {
public:
    static constexpr std::size_t kSlot = 10;
    virtual ~IMigration() = default;

    virtual bool Prefetch(IQueue& queue, void* pointer, std::size_t bytes, Location location) = 0;
    virtual bool Advise(void* pointer, std::size_t bytes, Advice advice, Location location) = 0;
};

/// The values of StreamOptions::priority that a device has. 0 is always among them.
struct PriorityRange {
    int lowest = 0;
    int highest = 0;
};

/// Streams whose work the device starts before that of others.
class DRVGPU_API IStreamPriority {
public:
    static constexpr std::size_t kSlot = 11;
    virtual ~IStreamPriority() = default;

    [[nodiscard]] virtual PriorityRange GetPriorities() = 0;
    /// As IBackend::CreateQueue. `priority` is in the range, and is not 0.
    [[nodiscard]] virtual std::shared_ptr<IQueue> CreatePriorityQueue(bool timed, int priority) = 0;
};

/// One entry of the table that a kernel scatters or gathers by. The offsets count from the two ends
/// of the launch.
struct MovePiece {
    std::uint64_t dst = 0;
    std::uint64_t src = 0;
    std::uint64_t bytes = 0;
};

/// What one launch of the kernel copies: the pieces of a table, or else the rows of a box.
struct MoveLaunch {
    /// With a table, where memory has addresses, both are null and the offsets are addresses.
    Region dst;
    Region src;
    /// An array of MovePiece, or null for a box.
    Region table;
    /// With a table, `height` counts the pieces and `width` is their mean size.
    Extent extent;
    /// Taken as they are: a source's pitch of 0 repeats its first row.
    Pitch dst_pitch;
    Pitch src_pitch;
};

/// A kernel that makes many small copies, of any alignment, in one launch.
class DRVGPU_API IMoveKernel {
public:
    static constexpr std::size_t kSlot = 12;
    virtual ~IMoveKernel() = default;

    /// Loads the kernel at the first call. False if it cannot run on this device.
    [[nodiscard]] virtual bool LoadMoveKernel() = 0;
    /// Whether the kernel may read, or write, Device or Pinned memory under this name.
    [[nodiscard]] virtual bool IsInKernelReach(const Region& region, bool written) = 0;
    /// The kernel is loaded, the queue is not capturing, and nothing written is also read.
    virtual void LaunchMove(IQueue& queue, const MoveLaunch& launch) = 0;
};

}  // namespace drv_gpu_lib
