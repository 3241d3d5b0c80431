#include "backends/opencl/sharing.hpp"

#include <array>
#include <atomic>
#include <cstdint>
#include <string>

#include "DrvGPU/core/errors.hpp"
#include "backends/release.hpp"
#include "src/core/shared_pages.hpp"
#include "src/system/keep_together.hpp"
#include "src/system/shared_memory.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// A buffer over another API's pages. Commands may use it only while it is acquired, and the other
/// API only while it is not. "Mapped" here means released.
class ImportedBuffer final : public IMapping {
public:
    ImportedBuffer(std::shared_ptr<ClContext> context, ClRef<cl_mem> buffer)
        : context_(std::move(context)), buffer_(std::move(buffer)) {}
    ImportedBuffer(const ImportedBuffer&) = delete;
    ImportedBuffer& operator=(const ImportedBuffer&) = delete;
    ~ImportedBuffer() override {
        ReleaseQuietly([&] { Map(); });
    }

    void Map() override { HandOver(/*acquired=*/false, "clEnqueueReleaseExternalMemObjectsKHR"); }
    void Unmap() override { HandOver(/*acquired=*/true, "clEnqueueAcquireExternalMemObjectsKHR"); }
    [[nodiscard]] bool IsMapped() const noexcept override { return !acquired_; }

private:
    using Call = cl_int(CL_API_CALL*)(cl_command_queue, cl_uint, const cl_mem*, cl_uint,
                                      const cl_event*, cl_event*);

    void HandOver(bool acquired, const char* name) {
        if (acquired_ == acquired) return;
        const ClApi& api = context_->GetApi();
        const auto call = reinterpret_cast<Call>(api.GetExtensionFunctionAddressForPlatform(
            GetPlatform(api, context_->GetDevice()), name));
        if (call == nullptr) throw Unsupported(context_->GetInfo().name + " lacks " + name);
        cl_mem handle = buffer_.get();
        context_->RunService(name, 0, [&](cl_command_queue queue, cl_event* event) {
            return call(queue, 1, &handle, 0, nullptr, event);
        });
        acquired_ = acquired;
    }

    std::shared_ptr<ClContext> context_;
    ClRef<cl_mem> buffer_;
    std::atomic<bool> acquired_{false};
};

}  // namespace

/// A driver may keep a copy of the host memory that a buffer is made over, and none says whether it
/// does. So this tries: the device must see a write that no map has announced, and the host one of
/// the device's.
bool ClSharing::WorksInHostMemory() {
    if (!context_->GetInfo().integrated) return false;
    const std::lock_guard lock(mutex_);
    if (works_in_host_memory_) return *works_in_host_memory_;

    const Allocation page = AllocateSharedHostPages(kSharedHostPage).allocation;
    const Allocation buffer = memory_->WrapHostPages(page);
    auto* const handle = static_cast<cl_mem>(buffer.block.handle);
    auto* const bytes = static_cast<volatile std::uint8_t*>(page.block.pointer);
    constexpr std::size_t kHalf = kSharedHostPage / 2;
    bool seen = true;
    for (const std::uint8_t value : std::array<std::uint8_t, 2>{1, 2}) {
        bytes[0] = value;
        context_->RunService("clEnqueueCopyBuffer", 1,
                             [&](cl_command_queue queue, cl_event* event) {
                                 return context_->GetApi().EnqueueCopyBuffer(
                                     queue, handle, handle, 0, kHalf, 1, 0, nullptr, event);
                             });
        seen = seen && bytes[kHalf] == value;
    }
    works_in_host_memory_ = seen;
    return seen;
}

std::size_t ClSharing::GetSharedPageSize() {
    return WorksInHostMemory() ? kSharedHostPage : 0;
}

bool ClSharing::CanOpen(SharedKind kind) {
    if (kind == SharedKind::Host) return WorksInHostMemory();
    const ClApi& api = context_->GetApi();
    return kind == SharedKind::Cuda && api.CreateBufferWithProperties != nullptr &&
           GetClText(api, context_->GetDevice(), CL_DEVICE_EXTENSIONS)
                   .find("cl_khr_external_memory_opaque_fd") != std::string::npos;
}

SharedAllocation ClSharing::AllocateShareable(std::size_t bytes) {
    return Wrap(AllocateSharedHostPages(bytes));
}

SharedAllocation ClSharing::OpenShared(const SharedPages& pages) {
    return pages.kind == SharedKind::Host ? Wrap(OpenSharedHostPages(pages)) : Import(pages);
}

SharedAllocation ClSharing::Wrap(const SharedAllocation& host) {
    return {memory_->WrapHostPages(host.allocation), host.pages};
}

SharedAllocation ClSharing::Import(const SharedPages& pages) {
    constexpr cl_mem_properties kOpaqueDescriptor = 0x2060;
    Descriptor ours = Descriptor::Duplicate(pages.descriptor);
    Descriptor drivers = Descriptor::Duplicate(pages.descriptor);
    const std::array<cl_mem_properties, 3> properties = {
        kOpaqueDescriptor, static_cast<cl_mem_properties>(drivers.Get()), 0};
    const ClApi& api = context_->GetApi();
    cl_int result = CL_SUCCESS;
    cl_mem handle = api.CreateBufferWithProperties(context_->GetContext(), properties.data(),
                                                   CL_MEM_READ_WRITE, pages.size, nullptr, &result);
    // That is how NVIDIA's driver refuses pages that are fewer than it was told.
    if (result > 0) {
        throw InvalidArgument(context_->GetInfo().name +
                              " cannot open the descriptor as shared pages of " +
                              std::to_string(pages.size) + " bytes");
    }
    context_->CheckAllocation(result, "clCreateBufferWithProperties", pages.size);
    static_cast<void>(drivers.Release());  // The buffer closes it.
    ClRef<cl_mem> owned(handle, {api.ReleaseMemObject});
    auto buffer = std::make_shared<ImportedBuffer>(context_, std::move(owned));
    const Block block{handle, handle, buffer.get()};
    const SharedPages kept{pages.kind, pages.size, ours.Get()};
    return {{block, pages.size, KeepTogether(std::move(ours), std::move(buffer))}, kept};
}

}  // namespace drv_gpu_lib::detail
