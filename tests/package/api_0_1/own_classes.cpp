// What a user may derive: a buffer class, the least backend that works, and one with every ability.

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <set>
#include <utility>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/core/allocation.hpp"
#include "DrvGPU/core/queue.hpp"
#include "DrvGPU/interop/device_guard.hpp"
#include "DrvGPU/memory/images.hpp"
#include "check.hpp"

namespace api {
namespace {

class OwnBuffer final : public IMemoryBuffer {
public:
    explicit OwnBuffer(std::size_t size) : bytes_(size) {}

    [[nodiscard]] std::size_t GetSize() const override { return bytes_.size(); }
    [[nodiscard]] MemoryType GetType() const override { return MemoryType::Shared; }
    void* GetDevicePointer() override { return bytes_.data(); }
    [[nodiscard]] const void* GetDevicePointer() const override { return bytes_.data(); }
    bool CopyFromHost(const void* data, std::size_t size, std::size_t offset) override {
        std::memmove(bytes_.data() + offset, data, size);
        return true;
    }
    bool CopyToHost(void* data, std::size_t size, std::size_t offset) override {
        std::memmove(data, bytes_.data() + offset, size);
        return true;
    }
    bool CopyToDevice(IMemoryBuffer& dst, std::size_t size, std::size_t src_offset,
                      std::size_t dst_offset) override {
        return dst.CopyFromHost(bytes_.data() + src_offset, size, dst_offset);
    }
    bool Map() override { return mapped_ = true; }
    void Unmap() override { mapped_ = false; }
    void* GetMappedPointer() override { return mapped_ ? bytes_.data() : nullptr; }
    void Wait() override { ready_ = true; }
    [[nodiscard]] bool IsReady() const override { return ready_; }

private:
    Bytes bytes_;
    bool mapped_ = true;
    bool ready_ = false;
};

/// Its time is the number of events recorded before it.
class OwnEvent final : public IEvent {
public:
    bool Query() override { return true; }
    void Wait() override {}
    double GetSecondsSince(IEvent& start) override {
        return time_ - dynamic_cast<OwnEvent&>(start).time_;
    }

private:
    static inline std::atomic<int> recorded{0};
    int time_ = recorded++;
};

/// Only the pure virtual functions. Work runs as it is enqueued.
class LeastQueue : public IQueue {
public:
    explicit LeastQueue(void* native) : native_(native) {}
    LeastQueue() : native_(this) {}

    [[nodiscard]] void* GetNative() const noexcept override { return native_; }
    void Copy(const Region& dst, const Region& src, std::size_t bytes) override {
        CHECK(!dst.OnHost() || !src.OnHost());
        std::memcpy(dst.Address(), src.Address(), bytes);
    }
    void Fill(const Region& dst, std::size_t bytes, std::uint32_t pattern,
              std::size_t pattern_bytes) override {
        CHECK(dst.space == Space::Device || dst.space == Space::Managed);
        for (std::size_t at = 0; at < bytes; at += pattern_bytes)
            std::memcpy((dst + at).Address(), &pattern, pattern_bytes);
    }
    std::shared_ptr<IEvent> Record(bool /*timed*/) override { return std::make_shared<OwnEvent>(); }
    bool Await(IEvent& event) override { return dynamic_cast<OwnEvent*>(&event) != nullptr; }
    void Finish() override {}
    bool IsIdle() override { return true; }

private:
    void* native_;
};

class FullQueue final : public LeastQueue {
public:
    void CopyAndFinish(const Region& dst, const Region& src, std::size_t bytes) override {
        IQueue::CopyAndFinish(dst, src, bytes);
    }
    void Barrier() override { IQueue::Barrier(); }
    void Flush() override { IQueue::Flush(); }
    [[nodiscard]] bool HasQuickIdleQuery() const noexcept override { return false; }
    [[nodiscard]] bool CanCapture() const noexcept override { return true; }
    bool IsCapturing() override { return capturing_; }

    void SetCapturing(bool capturing) noexcept { capturing_ = capturing; }

private:
    bool capturing_ = false;
};

class OwnMapping final : public IMapping {
public:
    void Map() override { mapped_ = true; }
    void Unmap() override { mapped_ = false; }
    [[nodiscard]] bool IsMapped() const noexcept override { return mapped_; }

private:
    bool mapped_ = true;
};

Allocation AllocateAligned(std::size_t bytes, std::size_t alignment) {
    void* const pointer =
        std::aligned_alloc(alignment, (bytes + alignment - 1) / alignment * alignment);
    if (pointer == nullptr) throw OutOfMemory("the host is full");
    return {Block{pointer, nullptr, nullptr}, bytes, std::shared_ptr<void>(pointer, std::free)};
}

DeviceInfo DescribeOwnDevice() {
    DeviceInfo info{3,     "own", "us", "toy", "0000:01:00.0", 64 * kMiB, 32 * kMiB, true,
                    false, true,  4,    32,    48 * kKiB,      kMiB,      {},        {}};
    info.memory_types = {MemoryType::Device, MemoryType::Shared, MemoryType::Unified};
    info.sharing = SharingSupport{true, false, false, false};
    return info;
}

/// Only the pure virtual functions.
class LeastBackend : public IBackend {
public:
    [[nodiscard]] BackendType GetType() const noexcept override { return BackendType::Custom; }
    [[nodiscard]] const DeviceInfo& GetDeviceInfo() const noexcept override { return info_; }
    [[nodiscard]] std::optional<std::size_t> GetFreeMemory() const override { return std::nullopt; }
    [[nodiscard]] void* GetNativeContext() const noexcept override { return context_.get(); }
    [[nodiscard]] void* GetNativeDevice() const noexcept override { return nullptr; }
    [[nodiscard]] bool IsDivisible(MemoryType type) const noexcept override {
        return type != MemoryType::Unified;
    }

protected:
    Allocation AllocateFromDriver(const AllocationRequest& request) override {
        CHECK(request.size != 0 && (request.flags & MemoryFlags::Zeroed) == 0);
        Allocation allocation = AllocateAligned(request.size, request.alignment);
        if (request.type != MemoryType::Unified) return allocation;
        const auto both = std::make_shared<std::pair<std::shared_ptr<void>, OwnMapping>>();
        both->first = std::exchange(allocation.owner, both);
        allocation.block.mapping = &both->second;
        return allocation;
    }
    std::shared_ptr<IQueue> OpenDefaultQueue() override { return BorrowQueue(nullptr); }
    std::shared_ptr<IQueue> CreateQueue(bool /*timed*/) override {
        return std::make_shared<LeastQueue>();
    }
    std::shared_ptr<IQueue> BorrowQueue(void* native) override {
        return std::make_shared<LeastQueue>(native);
    }

private:
    DeviceInfo info_ = DescribeOwnDevice();
    std::unique_ptr<char> context_ = std::make_unique<char>();
};

/// A handle, like an image, is the address of a Bytes object. An image is one row of bytes.
class FullBackend final : public LeastBackend,
                          public IVirtualMemory,
                          public IPointerImport,
                          public IHandleImport,
                          public IGraphCapture,
                          public IPitchedCopy,
                          public IBatchCopy,
                          public IImageCopy,
                          public ICurrentDevice,
                          public IPeerCopy,
                          public IHostRegistration,
                          public IMigration {
public:
    /// Whether the function was called since the last time that this was asked.
    [[nodiscard]] bool WasCalled(const std::string& function) const {
        return calls_->erase(function) != 0;
    }
    void EndGraph() { *graph_gone_ = true; }

    [[nodiscard]] StreamIdentity IdentifyStream(void* native) const override {
        Note("IdentifyStream");
        return {reinterpret_cast<std::uintptr_t>(native), true, false};
    }

    [[nodiscard]] std::size_t GetPageSize() const noexcept override { return 2 * kMiB; }
    Allocation ReserveAddresses(std::size_t bytes) override {
        return AllocateAligned(bytes, GetPageSize());
    }
    Allocation CommitPages(void* address, std::size_t bytes) override {
        Note("CommitPages");
        return {{address}, bytes, std::make_shared<char>()};
    }

    ForeignMemory ImportPointer(void* pointer, std::size_t /*bytes*/,
                                std::optional<MemoryType> stated) override {
        return {{{pointer}, kUnlimited, nullptr}, stated.value_or(MemoryType::Host), nullptr};
    }
    std::function<void(void*)> GetDeleter(void* /*pointer*/, MemoryType /*type*/) override {
        return [calls = calls_](void* /*pointer*/) { calls->insert("deleter"); };
    }
    Space ClassifyHostRange(const void* pointer, std::size_t /*bytes*/) override {
        return pointer == registered_ ? Space::Pinned : Space::Pageable;
    }

    ForeignMemory ImportHandle(void* handle) override {
        ForeignMemory memory;
        memory.allocation = CreateView(handle, 0, static_cast<Bytes*>(handle)->size());
        memory.type = MemoryType::Device;
        memory.server = nullptr;
        return memory;
    }
    void ReleaseHandle(void* /*handle*/) noexcept override { Note("ReleaseHandle"); }
    Allocation CreateView(void* handle, std::size_t offset, std::size_t bytes) override {
        Allocation view;
        view.block.pointer = static_cast<Bytes*>(handle)->data() + offset;
        view.block.handle = handle;
        view.size = bytes;
        return view;
    }
    Region GetRoot(const Region& region) override {
        return {region.space, region.base, region.offset};
    }

    std::shared_ptr<const std::atomic<bool>> WatchGraph(IQueue& /*queue*/) override {
        return graph_gone_;
    }

    bool CopyPitched(IQueue& queue, const Region& dst, Pitch dst_pitch, const Region& src,
                     Pitch src_pitch, Extent extent) override {
        if (extent.depth != 1) return false;
        Note("CopyPitched");
        for (std::size_t row = 0; row < extent.height; ++row)
            queue.Copy(dst + (row * dst_pitch.row), src + (row * src_pitch.row), extent.width);
        return true;
    }
    bool CopyBatch(IQueue& queue, const std::vector<RegionCopy>& copies) override {
        Note("CopyBatch");
        for (const RegionCopy& copy : copies) queue.Copy(copy.dst, copy.src, copy.bytes);
        return true;
    }

    std::size_t MeasureImage(void* image, ImageBox& box) override {
        if (box.size[0] == 0) box.size = {static_cast<Bytes*>(image)->size() - box.origin[0], 1, 1};
        return box.size[0];
    }
    void CopyImage(IQueue& /*queue*/, void* image, const ImageBox& box, const Region& pixels,
                   bool to_image) override {
        void* const first = static_cast<Bytes*>(image)->data() + box.origin[0];
        void* const packed = pixels.Address();
        std::memcpy(to_image ? first : packed, to_image ? packed : first, box.size[0]);
    }

    std::shared_ptr<void> MakeCurrent() override {
        Note("MakeCurrent");
        return {nullptr, [calls = calls_](void* /*nothing*/) { calls->insert("restore"); }};
    }
    bool CanReach(IBackend& other) override {
        return dynamic_cast<FullBackend*>(&other) != nullptr;
    }
    Allocation RegisterHostMemory(void* pointer, std::size_t bytes) override {
        registered_ = pointer;
        return {{pointer}, bytes, nullptr};
    }
    bool Prefetch(IQueue& /*queue*/, void* /*pointer*/, std::size_t bytes,
                  Location location) override {
        return bytes == 64 && location == Location::Device;
    }
    bool Advise(void* /*pointer*/, std::size_t bytes, Advice advice, Location location) override {
        return bytes == 64 && advice == Advice::AccessedBy && location == Location::Host;
    }

protected:
    std::shared_ptr<IQueue> CreateQueue(bool /*timed*/) override {
        return std::make_shared<FullQueue>();
    }
    [[nodiscard]] bool HasContextWait() const noexcept override { return true; }
    void SynchronizeContext() override { Note("SynchronizeContext"); }
    bool FreeForeign(void* /*pointer*/) override {
        Note("FreeForeign");
        return true;
    }

private:
    void Note(const char* function) const { calls_->insert(function); }

    std::shared_ptr<std::set<std::string>> calls_ = std::make_shared<std::set<std::string>>();
    std::shared_ptr<std::atomic<bool>> graph_gone_ = std::make_shared<std::atomic<bool>>(false);
    const void* registered_ = nullptr;
};

void UseOwnBuffer(IBackend& backend) {
    OwnBuffer own(64);
    GPUBuffer device(&backend, 64);
    const Stream stream(backend);
    CHECK(own.Data(stream) == own.GetDevicePointer() && own.IsReady());
    CHECK(own.GetCLMem() == nullptr && own.GetCLMemFor(stream) == nullptr);
    CHECK(KeepsBytes(device) && device.CopyToDevice(own, 64) && Read(own) == MakeBytes(64));
    Fill(own, 64, std::uint8_t{5});
    CopyAsync(device, own, 64, stream).Wait();
    CHECK(Read(device) == Bytes(64, 5));
    {
        const DeviceAccess access(own);
        CHECK(own.GetMappedPointer() == nullptr && access.Data() == own.Data());
    }
    CHECK(own.GetMappedPointer() != nullptr && BufferView<char>(own).Map()[63] == 5);
}

void UseOwnBackend(const std::shared_ptr<IBackend>& backend, IBackend& real) {
    const DrvGPU gpu(backend);
    MemoryManager& memory = gpu.GetMemoryManager();
    const DeviceInfo& info = gpu.GetDeviceInfo();
    CHECK(backend->Describe() == "custom device 3 (own)" && memory.GetBudget() == 64 * kMiB);
    CHECK(info.vendor == "us" && info.architecture == "toy" && info.pci_address == "0000:01:00.0");
    CHECK(info.max_allocation == 32 * kMiB && info.is_gpu && !info.integrated);
    CHECK(info.portable_pinned && info.compute_units == 4 && info.warp_size == 32);
    CHECK(info.local_memory == 48 * kKiB && info.l2_cache == kMiB && info.sharing.coarse_grain);

    const Stream stream(*backend, {true});
    const Event start = stream.Record();
    CHECK(stream.Record().GetSecondsSince(start) > 0 && stream.IsIdle());
    const std::shared_ptr<IEvent> event = std::make_shared<OwnEvent>();
    CHECK(Event(event).Get() == event.get() && Event(event).IsReady());
    GPUBuffer elsewhere(&real, 64);
    for (const MemoryType type : info.memory_types) {
        const auto buffer = memory.AllocateBuffer(64, {type, stream, MemoryFlags::Zeroed});
        CHECK(Read(*buffer) == Bytes(64, 0) && KeepsBytes(*buffer));
        Fill(elsewhere, 64, std::uint8_t{0});
        CHECK(buffer->CopyToDevice(elsewhere, 64) && Read(elsewhere) == MakeBytes(64));
        buffer->Unmap();
        FillAsync(*buffer, 64, std::uint16_t{0x0202}, stream);
        CHECK(Read(*buffer) == Bytes(64, 2));
    }
    const Allocation unified = backend->AllocateMemory({64, MemoryType::Unified});
    CHECK(unified.block.mapping != nullptr && unified.block.mapping->IsMapped());
    gpu.Synchronize();
    CHECK(memory.Trim() > 0 && memory.GetReservedMemory() == 0);
}

template <typename... Abilities>
void FindAbilities(LeastBackend& least, FullBackend& full) {
    CHECK(((least.Find<Abilities>() == nullptr) && ...));
    CHECK(((full.Find<Abilities>() == &full) && ...));
    CHECK(std::set<std::size_t>{Abilities::kSlot...}.size() == sizeof...(Abilities));
}

void UseCopyAbilities(FullBackend& backend, MemoryManager& memory) {
    const auto from = memory.AllocateBuffer(4096);
    const auto to = memory.AllocateBuffer(4096);
    CHECK(backend.WasCalled("CommitPages") && KeepsBytes(*from));
    for (const std::size_t column : {0U, 32U})
        Copy(PitchedCopy{{*to, column}, {64}, {*from, column}, {64}, {32, 64}});
    CHECK(backend.WasCalled("CopyPitched") && Read(*to) == Read(*from));

    Fill(*to, 4096, std::uint8_t{0});
    std::vector<CopyItem> items;
    for (const std::size_t first : {0U, 64U}) {
        for (std::size_t at = first; at < 4096; at += 128)
            items.push_back({{*to, at}, {*from, at}, 64});
    }
    CopyBatch(items);
    CHECK(backend.WasCalled("CopyBatch") && Read(*to) == Read(*from));

    FullBackend peer;
    GPUBuffer remote(&peer, 4096);
    Copy(remote, *from, 4096);
    CHECK(Read(remote) == Read(*from));
    CHECK(GetTransferStatistics(peer)[Route::Peer] + GetTransferStatistics(backend)[Route::Peer] ==
          4096);

    Bytes image(64);
    auto* const handle = reinterpret_cast<cl_mem>(&image);
    CHECK(CopyToImage(handle, *from) == 64 && image == MakeBytes(64));
    const Stream stream(backend);
    const ImageCopy part{ImageBox{{8, 0, 0}, {4, 1, 1}}, 16, stream};
    CHECK(CopyFromImage(*to, handle, part) == 4 && !part.queue.IsDefault());
    CHECK(Read(*to).at(part.offset) == image[part.box.origin[0]]);
    CHECK(CopyToImage(handle, *to, part) == 4 && CopyFromImage(*to, handle) == 64);
}

void UseImportAbilities(FullBackend& backend) {
    Bytes foreign(64);
    {
        ExternalCLBufferAdapter adapter(&backend, reinterpret_cast<cl_mem>(&foreign), 64, true);
        CHECK(backend.WasCalled("ReleaseHandle"));
        CHECK(KeepsBytes(adapter) && foreign == MakeBytes(64));
        const ExternalPointerAdapter owning(&backend, foreign.data(), 64,
                                            {{}, MemoryType::Device, true, nullptr});
        CHECK(owning.GetType() == MemoryType::Device);
    }
    backend.Synchronize();
    CHECK(backend.WasCalled("SynchronizeContext") && backend.WasCalled("deleter"));
    backend.Free(foreign.data());
    CHECK(backend.WasCalled("FreeForeign"));
    const HostRegistration pinned(backend, foreign.data(), 64);
    CHECK(pinned.GetDevicePointer() == foreign.data());
    CHECK(backend.Find<IPointerImport>()->ClassifyHostRange(foreign.data(), 64) == Space::Pinned);
}

void UseStreamAbilities(FullBackend& backend, MemoryManager& memory) {
    {
        const DeviceGuard current(backend);
        CHECK(backend.WasCalled("MakeCurrent") && !backend.WasCalled("restore"));
    }
    CHECK(backend.WasCalled("restore"));
    {
        const auto unified = memory.AllocateBuffer(64, MemoryType::Unified);
        const DeviceAccess access(*unified);
        CHECK(Prefetch(*unified, Location::Device));
        CHECK(Advise(*unified, Advice::AccessedBy, Location::Host));
    }
    static char handle = 0;
    memory.Free(memory.Allocate(64, StreamRef::FromNative(&handle)));
    CHECK(backend.WasCalled("IdentifyStream"));
    const StreamIdentity identity = backend.IdentifyStream(nullptr);
    CHECK(identity.key == 0 && identity.reliable && !identity.per_thread);

    const Stream stream(backend);
    auto& queue = static_cast<FullQueue&>(*stream.GetNative<LeastQueue*>());
    auto buffer = memory.AllocateBuffer(64, stream);
    queue.SetCapturing(true);
    CHECK(buffer->Data(stream) != nullptr);
    queue.SetCapturing(false);
    buffer.reset();
    memory.Synchronize();
    CHECK(memory.GetAllocationCount() == 1);
    backend.EndGraph();
    memory.Synchronize();
    CHECK(memory.GetAllocationCount() == 0);
}

}  // namespace

void UseOwnClasses(IBackend& backend) {
    UseOwnBuffer(backend);
    const auto least = std::make_shared<LeastBackend>();
    const auto full = std::make_shared<FullBackend>();
    UseOwnBackend(least, backend);
    UseOwnBackend(full, backend);
    LeastQueue queue;
    CHECK(queue.HasQuickIdleQuery() && !queue.CanCapture() && !queue.IsCapturing());
    FindAbilities<IVirtualMemory, IPointerImport, IHandleImport, IGraphCapture, IPitchedCopy,
                  IBatchCopy, IImageCopy, ICurrentDevice, IPeerCopy, IHostRegistration, IMigration>(
        *least, *full);
    MemoryManager memory(full.get());
    UseCopyAbilities(*full, memory);
    UseImportAbilities(*full);
    UseStreamAbilities(*full, memory);
}

}  // namespace api
