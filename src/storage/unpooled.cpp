#include "DrvGPU/detail/storage/unpooled.hpp"

#include <memory>
#include <string>
#include <utility>

#include "src/storage/unpooled_storage.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// Lets go of what we hold of foreign memory, and then tells its owner.
struct ForeignOwner {
    ForeignOwner() = default;
    ForeignOwner(const ForeignOwner&) = delete;
    ForeignOwner& operator=(const ForeignOwner&) = delete;
    ~ForeignOwner() {
        ours.reset();
        if (deleter && !IsProcessHalted()) Attempt("a buffer's deleter", [&] { deleter(address); });
    }

    std::shared_ptr<void> ours;
    std::function<void(void*)> deleter;
    void* address = nullptr;
};

StoragePtr WrapForeign(const std::shared_ptr<IBackend>& backend, const ForeignMemory& memory,
                       std::size_t size, StreamRef stream, std::function<void(void*)> deleter) {
    if (size > memory.allocation.size) {
        throw InvalidArgument("the size of " + std::to_string(size) + " bytes exceeds the " +
                              std::to_string(memory.allocation.size) + " that the memory has");
    }
    const std::shared_ptr<IBackend>& server = memory.server ? memory.server : backend;
    // No allocation is made in a foreign context, which would let go of earlier buffers there.
    if (memory.server) DeviceContext::Of(*server).ReleaseFinishedIfAny();
    const auto owner = std::make_shared<ForeignOwner>();
    StoragePtr storage = UnpooledStorage::Make(
        memory.allocation.block, size, memory.type, MemoryFlags::Default,
        {server, stream, owner, /*foreign=*/true, /*awaited=*/deleter != nullptr,
         /*borrowed=*/!deleter && !memory.allocation.owner});
    storage->MarkTaken();  // by its owner, who has the pointer
    owner->ours = memory.allocation.owner;
    owner->deleter = std::move(deleter);
    owner->address = memory.allocation.block.pointer;
    return storage;
}

}  // namespace

StoragePtr AllocateUnpooled(IBackend* backend, const AllocationRequest& request) {
    const std::shared_ptr<IBackend> alive = KeepAlive(backend);
    DeviceContext& device = DeviceContext::Of(*alive);
    const Allocation allocation = device.AllocateUnpooled(request);
    return UnpooledStorage::Make(allocation.block, request.size, request.type, request.flags,
                                 {alive, {}, allocation.owner});
}

StoragePtr WrapHandle(IBackend* backend, void* handle, std::optional<std::size_t> size,
                      bool consume, StreamRef stream, std::function<void(void*)> deleter) {
    const std::shared_ptr<IBackend> alive = KeepAlive(backend);
    auto* const handles = alive->Find<IHandleImport>();
    if (handles == nullptr) {
        throw InvalidArgument("a cl_mem needs an OpenCL backend, not " + alive->Describe());
    }
    const ForeignMemory memory = handles->ImportHandle(handle);
    auto storage = WrapForeign(alive, memory, size.value_or(memory.allocation.size), stream,
                               std::move(deleter));
    if (consume) handles->ReleaseHandle(handle);
    return storage;
}

StoragePtr WrapPointer(IBackend* backend, void* pointer, std::size_t size, PointerClaim claim) {
    const std::shared_ptr<IBackend> alive = KeepAlive(backend);
    if (pointer == nullptr && size != 0) throw InvalidArgument("the pointer is null");
    if (claim.take_ownership && claim.deleter) {
        throw InvalidArgument("give either take_ownership or a deleter, not both");
    }
    CheckRange(0, size, kLargestRequest);
    auto* const driver = pointer == nullptr ? nullptr : alive->Find<IPointerImport>();
    ForeignMemory memory{
        {{pointer}, kUnlimited, nullptr}, claim.type.value_or(MemoryType::Host), {}};
    if (driver != nullptr) memory = driver->ImportPointer(pointer, size, claim.type);
    if (driver != nullptr && memory.type != MemoryType::Device &&
        FindProtected(pointer) == MemoryType::Device) {
        throw InvalidArgument(FormatAddress(pointer) + " is Device memory that " +
                              alive->Describe() + " cannot reach by address: use its buffer");
    }
    if (claim.type && claim.type != memory.type) {
        throw InvalidArgument(FormatAddress(pointer) + " is " + ToString(memory.type) +
                              " memory on " + alive->Describe() + ", not " + ToString(*claim.type));
    }
    alive->CheckRequest({size, memory.type});
    if (claim.take_ownership && pointer != nullptr) {
        if (driver == nullptr || FindProtected(pointer)) {
            throw InvalidArgument(FormatAddress(pointer) + " is not memory that " +
                                  alive->Describe() + " may free; borrow it, or pass a deleter");
        }
        claim.deleter = driver->GetDeleter(pointer, memory.type);
    }
    return WrapForeign(alive, memory, size, claim.stream, std::move(claim.deleter));
}

}  // namespace drv_gpu_lib::detail
