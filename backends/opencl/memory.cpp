#include "backends/opencl/memory.hpp"

#include <atomic>
#include <list>
#include <utility>

#include "backends/release.hpp"
#include "src/core/host_allocation.hpp"

namespace drv_gpu_lib::detail {

/// Storage whose cl_mem is gone. The driver says so in a callback, where calling it back is not
/// safe, so the storage waits here for our next call.
class ClGraveyard {
public:
    using Plot = std::list<std::shared_ptr<void>>;

    /// Once the backend is gone there is no next call, and `plot` is left to the caller.
    void Bury(Plot& plot) noexcept {
        const std::lock_guard lock(mutex_);
        if (open_) buried_.splice(buried_.end(), plot);
    }
    void Clear(bool stay_open = true) noexcept {
        Plot dead;
        const std::lock_guard lock(mutex_);
        dead.swap(buried_);
        open_ = open_ && stay_open;
    }

private:
    std::mutex mutex_;
    Plot buried_;
    bool open_ = true;
};

namespace {

constexpr cl_map_flags kReadWrite = CL_MAP_READ | CL_MAP_WRITE;
constexpr cl_bitfield kNvidiaLocationHost = 1;

/// A Shared buffer: a cl_mem and the host address of the same bytes.
class SharedBuffer final : public IMapping {
public:
    /// `coherent` is the address of memory that needs no mapping, or null.
    SharedBuffer(std::shared_ptr<ClContext> context, std::shared_ptr<ClGraveyard> graveyard,
                 ClRef<cl_mem> buffer, std::size_t bytes, void* coherent) noexcept
        : context_(std::move(context)),
          graveyard_(std::move(graveyard)),
          buffer_(std::move(buffer)),
          bytes_(bytes),
          address_(coherent) {}
    SharedBuffer(const SharedBuffer&) = delete;
    SharedBuffer& operator=(const SharedBuffer&) = delete;
    ~SharedBuffer() override {
        if (IsProcessHalted()) return;
        context_->GetPinned().Remove(address_);
        // A driver never frees a buffer that is still mapped, so this is worth a second try.
        if (!Succeeds([&] { Unmap(); })) Succeeds([&] { Unmap(); });
        buffer_.reset();
        graveyard_->Clear();
    }

    /// Maps the buffer for the first time, if it needs that, and gives the way to reach it.
    [[nodiscard]] Block Open() {
        const bool coherent = address_ != nullptr;
        if (!coherent) Map();
        context_->GetPinned().Add(address_, bytes_, MemoryType::Shared);
        return {address_, buffer_.get(), coherent ? nullptr : this};
    }

    void Map() override {
        if (mapped_) return;
        void* address = nullptr;
        context_->RunService(
            "clEnqueueMapBuffer", bytes_, [&](cl_command_queue queue, cl_event* event) {
                cl_int result = CL_SUCCESS;
                address =
                    context_->GetApi().EnqueueMapBuffer(queue, buffer_.get(), CL_TRUE, kReadWrite,
                                                        0, bytes_, 0, nullptr, event, &result);
                return result;
            });
        if (address_ != nullptr && address != address_) {
            UnmapAt(address);
            throw DeviceError("the OpenCL driver mapped a Shared buffer at a new address");
        }
        address_ = address;
        mapped_ = true;
    }
    void Unmap() override {
        if (!mapped_) return;
        UnmapAt(address_);
        mapped_ = false;
    }
    [[nodiscard]] bool IsMapped() const noexcept override { return mapped_; }

private:
    void UnmapAt(void* address) {
        context_->RunService("clEnqueueUnmapMemObject", bytes_,
                             [&](cl_command_queue queue, cl_event* event) {
                                 return context_->GetApi().EnqueueUnmapMemObject(
                                     queue, buffer_.get(), address, 0, nullptr, event);
                             });
    }

    std::shared_ptr<ClContext> context_;
    std::shared_ptr<ClGraveyard> graveyard_;
    ClRef<cl_mem> buffer_;
    std::size_t bytes_;
    void* address_;
    std::atomic<bool> mapped_{false};
};

class CoarseSvm final : public IMapping {
public:
    CoarseSvm(std::shared_ptr<ClContext> context, Allocation storage)
        : context_(std::move(context)), storage_(std::move(storage)) {
        context_->GetCoarseSvm().Add(storage_.block.pointer, storage_.size, MemoryType::SVM);
    }
    CoarseSvm(const CoarseSvm&) = delete;
    CoarseSvm& operator=(const CoarseSvm&) = delete;
    ~CoarseSvm() override {
        ReleaseQuietly([&] {
            context_->GetCoarseSvm().Remove(storage_.block.pointer);
            Unmap();
        });
    }

    void Map() override {
        if (mapped_) return;
        context_->CheckAllocation(context_->GetApi().EnqueueSVMMap(
                                      context_->GetServiceQueue(), CL_TRUE, kReadWrite,
                                      storage_.block.pointer, storage_.size, 0, nullptr, nullptr),
                                  "clEnqueueSVMMap", storage_.size);
        mapped_ = true;
    }
    void Unmap() override {
        if (!mapped_) return;
        context_->RunService("clEnqueueSVMUnmap", storage_.size,
                             [&](cl_command_queue queue, cl_event* event) {
                                 return context_->GetApi().EnqueueSVMUnmap(
                                     queue, storage_.block.pointer, 0, nullptr, event);
                             });
        mapped_ = false;
    }
    [[nodiscard]] bool IsMapped() const noexcept override { return mapped_; }

private:
    std::shared_ptr<ClContext> context_;
    Allocation storage_;
    std::atomic<bool> mapped_{false};
};

Allocation WithCoarseMapping(std::shared_ptr<ClContext> context, const Allocation& storage) {
    auto mapping = std::make_shared<CoarseSvm>(std::move(context), storage);
    const Block block{storage.block.pointer, nullptr, mapping.get()};
    return {block, storage.size, std::move(mapping)};
}

bool IsAligned(const void* pointer, std::size_t alignment) noexcept {
    return reinterpret_cast<std::uintptr_t>(pointer) % alignment == 0;
}

}  // namespace

ClMemory::ClMemory(std::shared_ptr<ClContext> context)
    : context_(std::move(context)), graveyard_(std::make_shared<ClGraveyard>()) {
    const ClApi& api = context_->GetApi();
    const std::string extensions = GetClText(api, context_->GetDevice(), CL_DEVICE_EXTENSIONS);
    if (extensions.find("cl_nv_create_buffer") == std::string::npos) return;
    auto* const platform = GetPlatform(api, context_->GetDevice());
    create_buffer_nv_ = reinterpret_cast<CreateBufferNv>(
        api.GetExtensionFunctionAddressForPlatform(platform, "clCreateBufferNV"));
}

ClMemory::~ClMemory() {
    if (!IsProcessHalted()) graveyard_->Clear(/*stay_open=*/false);
}

Allocation ClMemory::Allocate(const AllocationRequest& request) {
    graveyard_->Clear();
    const DeviceInfo& info = context_->GetInfo();
    if (request.size > info.max_allocation) {
        throw OutOfMemory(FormatBytes(request.size) + " is too large for one allocation on " +
                          info.name + ", whose limit is " + FormatBytes(info.max_allocation));
    }
    if (request.type == MemoryType::Device) return AllocateBuffer(request.size);
    if (request.type == MemoryType::Shared) return AllocateShared(request);
    if (info.sharing.fine_grain && (request.flags & MemoryFlags::CoarseGrain) == 0) {
        return AllocateSvm(request, /*fine_grain=*/true);
    }
    Allocation coarse = WithCoarseMapping(context_, AllocateSvm(request, /*fine_grain=*/false));
    coarse.block.mapping->Map();
    return coarse;
}

Allocation ClMemory::WrapSvm(void* pointer, std::size_t bytes) {
    const Allocation memory{{pointer}, bytes, nullptr};
    return bytes == 0 ? memory : WithCoarseMapping(context_, memory);
}

Allocation ClMemory::WrapHostPages(const Allocation& pages) {
    graveyard_->Clear();
    cl_mem handle = CreateBufferOver(pages).release();
    return {{handle, handle},
            pages.size,
            Own(handle, [context = context_, graveyard = graveyard_](void* dying) {
                context->GetApi().ReleaseMemObject(static_cast<cl_mem>(dying));
                graveyard->Clear();
            })};
}

Allocation ClMemory::AllocateBuffer(std::size_t bytes) {
    ClRef<cl_mem> buffer = context_->CreateBuffer(bytes);
    cl_mem handle = buffer.get();
    // Drivers find the memory at a buffer's first use, so that is where they run out of it.
    context_->RunService("the first use of a new buffer", bytes,
                         [&](cl_command_queue queue, cl_event* event) {
                             const char zero = 0;
                             return context_->GetApi().EnqueueFillBuffer(queue, handle, &zero, 1, 0,
                                                                         1, 0, nullptr, event);
                         });
    return {{handle, handle}, bytes, std::shared_ptr<_cl_mem>(std::move(buffer))};
}

Allocation ClMemory::AllocateShared(const AllocationRequest& request) {
    const auto open = [&](ClRef<cl_mem> buffer, void* coherent) {
        auto shared = std::make_shared<SharedBuffer>(context_, graveyard_, std::move(buffer),
                                                     request.size, coherent);
        const Block block = shared->Open();
        return Allocation{block, request.size, std::move(shared)};
    };
    if (context_->GetInfo().sharing.fine_grain) {
        const Allocation storage = AllocateSvm(request, /*fine_grain=*/true);
        // A buffer is promised to be the SVM itself only from the start of an allocation. On a CPU
        // device there is no other memory for it to be.
        if (storage.block.pointer == storage.owner.get() || !context_->GetInfo().is_gpu) {
            return open(CreateBufferOver(storage), storage.block.pointer);
        }
    }
    if (create_buffer_nv_ != nullptr) {
        cl_int result = CL_SUCCESS;
        cl_mem buffer = create_buffer_nv_(context_->GetContext(), CL_MEM_READ_WRITE,
                                          kNvidiaLocationHost, request.size, nullptr, &result);
        context_->CheckAllocation(result, "clCreateBufferNV", request.size);
        Allocation located = open({buffer, {context_->GetApi().ReleaseMemObject}}, nullptr);
        if (IsAligned(located.block.pointer, request.alignment)) return located;
    }
    // Whole pages are what lets a driver use the host's memory in place.
    constexpr std::size_t kPage = 4 * kKiB;
    Allocation storage =
        AllocateHostMemory(AlignUp(request.size, kPage), std::max(request.alignment, kPage));
    storage.size = request.size;
    return open(CreateBufferOver(storage), nullptr);
}

Allocation ClMemory::AllocateSvm(const AllocationRequest& request, bool fine_grain) {
    cl_svm_mem_flags flags = CL_MEM_READ_WRITE;
    if (fine_grain) flags |= CL_MEM_SVM_FINE_GRAIN_BUFFER;
    if ((request.flags & MemoryFlags::Atomics) != 0) flags |= CL_MEM_SVM_ATOMICS;
    // The driver takes no alignment above 128 bytes: so look, and pad if needed.
    for (std::size_t padding = 0;; padding = request.alignment) {
        void* const base =
            context_->GetApi().SVMAlloc(context_->GetContext(), flags, request.size + padding, 0);
        if (base == nullptr) {
            context_->Check(CL_MEM_OBJECT_ALLOCATION_FAILURE, "clSVMAlloc", request.size);
        }
        auto owner = Own(base, [context = context_](void* dying) {
            context->GetPinned().Remove(dying);
            context->GetApi().SVMFree(context->GetContext(), dying);
        });
        const auto address = reinterpret_cast<std::uintptr_t>(base);
        const std::size_t skipped = AlignUp(address, request.alignment) - address;
        if (skipped > padding) continue;
        // Queued work writes it in place, so a copy from a plain pointer into it must queue too.
        if (fine_grain) context_->GetPinned().Add(base, request.size + padding, request.type);
        return {{static_cast<std::byte*>(base) + skipped}, request.size, std::move(owner)};
    }
}

/// Other libraries may retain the handle, so the storage lives until the driver says it is gone.
ClRef<cl_mem> ClMemory::CreateBufferOver(const Allocation& storage) {
    struct Will {
        std::shared_ptr<ClGraveyard> graveyard;
        ClGraveyard::Plot plot;
    };
    auto will = std::make_unique<Will>(Will{graveyard_, {storage.owner}});
    ClRef<cl_mem> buffer = context_->CreateBuffer(storage.size, storage.block.pointer);
    const auto on_death = [](cl_mem /*buffer*/, void* data) {
        if (IsProcessHalted()) return;
        const std::unique_ptr<Will> dead(static_cast<Will*>(data));
        dead->graveyard->Bury(dead->plot);
    };
    context_->Check(
        context_->GetApi().SetMemObjectDestructorCallback(buffer.get(), on_death, will.get()),
        "clSetMemObjectDestructorCallback");
    static_cast<void>(will.release());
    return buffer;
}

}  // namespace drv_gpu_lib::detail
