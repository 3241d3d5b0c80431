// The manager, its buffers, and what is built on them.

#include <array>
#include <fstream>
#include <iostream>
#include <numeric>
#include <sstream>
#include <string_view>
#include <type_traits>
#include <utility>

#include "DrvGPU/diagnostics/statistics.hpp"
#include "DrvGPU/diagnostics/tags.hpp"
#include "DrvGPU/memory/advisor.hpp"
#include "DrvGPU/memory/arena.hpp"
#include "DrvGPU/memory/buffer.hpp"
#include "DrvGPU/memory/buffer_view.hpp"
#include "DrvGPU/memory/device_access.hpp"
#include "DrvGPU/memory/gpu_buffer.hpp"
#include "DrvGPU/memory/i_memory_buffer.hpp"
#include "DrvGPU/memory/managed.hpp"
#include "DrvGPU/memory/memory_manager.hpp"
#include "DrvGPU/memory/memory_options.hpp"
#include "DrvGPU/memory/migration.hpp"
#include "DrvGPU/memory/svm_buffer.hpp"
#include "DrvGPU/memory/svm_capabilities.hpp"
#include "check.hpp"

namespace api {
namespace {

bool IsAligned(const void* pointer, std::size_t alignment) {
    return reinterpret_cast<std::uintptr_t>(pointer) % alignment == 0;
}

void UseRawMemory(IBackend& backend) {
    MemoryManager memory(&backend);
    CHECK(&memory.GetBackend() == &backend && memory.Allocate(0) == nullptr);
    const Stream stream(backend);
    const Stream other(backend);
    void* const plain = memory.Allocate(100);
    void* const zeroed = memory.Allocate(200, MemoryFlags::Zeroed | MemoryFlags::Dedicated);
    void* const ordered = memory.Allocate(300, stream);
    void* const pinned =
        memory.Allocate(400, {MemoryType::Shared, stream, MemoryFlags::Mapped, 4096});
    Bytes back(200, 1);
    backend.MemcpyDeviceToHost(back.data(), zeroed, 200);
    CHECK(back == Bytes(200, 0) && IsAligned(pinned, 4096));
    CHECK(memory.Owns(plain) && !memory.Owns(back.data()));
    CHECK(memory.GetAllocationCount() == 4 && memory.GetCurrentMemoryUsage() == 1000);
    memory.Free(plain);
    memory.Free(zeroed, StreamRef());
    memory.Free(ordered, stream);
    memory.FreeAfter(pinned, {stream, other});
    memory.Free(back.data());
    CHECK(TakeErrors() == 1);
    memory.Synchronize();
    CHECK(memory.GetAllocationCount() == 0 && memory.GetPeakMemoryUsage() == 1000);
    CHECK(memory.GetTotalAllocatedBytes() == 1000);
    memory.ResetStatistics();
    CHECK(memory.GetTotalAllocatedBytes() == 0 && memory.GetPeakMemoryUsage() == 0);

    const std::size_t reserved = memory.GetReservedMemory();
    CHECK(memory.Trim(kUnlimited) == 0 && memory.Trim(MemoryType::Shared, kUnlimited) == 0);
    const std::size_t unpinned = memory.Trim(MemoryType::Shared);
    CHECK(unpinned > 0 && unpinned + memory.Trim() == reserved && memory.GetReservedMemory() == 0);

    memory.SetBudget(32 * kMiB);
    memory.SetBudget(8 * kMiB, MemoryType::Shared);
    CHECK(memory.GetBudget() == 32 * kMiB && memory.GetBudget(MemoryType::Shared) == 8 * kMiB);
    CHECK(memory.GetAvailableMemory() == 32 * kMiB);
    CHECK(memory.GetAvailableMemory(MemoryType::Shared) == 8 * kMiB);
    CHECK_THROWS(OutOfMemory, memory.Allocate(33 * kMiB));
    if (backend.IsDivisible(MemoryType::Device)) {
        memory.Reserve(4 * kMiB);
        memory.Reserve(8 * kMiB, MemoryType::Device);
        CHECK(memory.GetReservedMemory() >= 8 * kMiB);
    } else {
        CHECK_THROWS(Unsupported, memory.Reserve(4 * kMiB));
    }
}

void UseOptions(IBackend& backend, const std::string& folder) {
    std::vector<Shortage> shortages;
    MemoryOptions options;
    options.budget[MemoryType::Device] = 8 * kMiB;
    options.release_threshold[MemoryType::Device] = 0;
    options.reserve = backend.IsDivisible(MemoryType::Device) ? 4 * kMiB : 0;
    options.pooling = true;
    options.checking = false;
    options.trace_path = folder + "/trace.csv";
    options.virtual_memory = false;
    options.max_pending = kMiB;
    options.on_out_of_memory = [&](const Shortage& shortage) {
        shortages.push_back(shortage);
        return shortage.attempt == 0;
    };
    {
        MemoryManager memory(&backend, options);
        CHECK(memory.GetReservedMemory() >= options.reserve);
        AllocationOptions lenient;
        lenient.type = MemoryType::Device;
        lenient.stream = StreamRef();
        lenient.flags = MemoryFlags::HostFallback;
        lenient.alignment = 512;
        const auto held = memory.AllocateBuffer(4 * kMiB);
        CHECK(memory.AllocateBuffer(6 * kMiB, lenient)->GetType() == MemoryType::Shared);
        CHECK(shortages.size() == 2 && shortages.back().attempt == 1);
        CHECK(shortages.at(0).bytes == 6 * kMiB && shortages.at(0).type == MemoryType::Device);
        CHECK(memory.Check() == 0);
    }
    std::ostringstream trace;
    trace << std::ifstream(folder + "/trace.csv").rdbuf();
    CHECK(Contains(trace.str(), "4194304"));

    MemoryManager checked(&backend, {{}, {}, 0, true, true, std::nullopt, true, kMiB, nullptr});
    const auto buffer = checked.AllocateBuffer(100, MemoryType::Host);
    buffer->Data<char>()[100] ^= 1;  // the first guard byte
    CHECK(checked.Check() == 1 && TakeErrors() == 1);
}

void UseStatistics(IBackend& backend) {
    MemoryManager memory(&backend);
    CHECK(ScopedTag::GetCurrent() == nullptr);
    const ScopedTag tag("weights");
    CHECK(*ScopedTag::GetCurrent() == "weights");
    memory.Free(memory.Allocate(1000));
    memory.Synchronize();
    const auto buffer = memory.AllocateBuffer(1000);
    CHECK(KeepsBytes(*buffer));

    const MemoryStatistics statistics = memory.GetSnapshot();
    const PoolStatistics& pool = statistics.types[MemoryType::Device];
    const UsageStatistics& usage = statistics.total;
    CHECK(usage.live_bytes == 1000 && usage.live_count == 1 && usage.peak_bytes == 1000);
    CHECK(usage.total_bytes == 2000 && usage.total_count == 2);
    CHECK(pool.reserved_bytes >= 1000 && pool.peak_reserved_bytes >= pool.reserved_bytes);
    CHECK(pool.budget == memory.GetBudget() && pool.pending_bytes == 0 && pool.cache_hits == 1);
    CHECK(pool.largest_free_block <= pool.free_bytes && pool.free_bytes < pool.reserved_bytes);
    const TagStatistics& tagged = statistics.tags.at(0);
    CHECK(tagged.tag == "weights" && tagged.live_bytes == 1000);
    std::size_t copied = 0;
    for (const CopiedBytes& copy : statistics.copies) copied += copy.route.empty() ? 0 : copy.bytes;
    CHECK(copied >= 2000 && Contains(statistics.device, backend.GetDeviceInfo().name));
    CHECK(statistics.staging_bytes == GetTransferStatistics(backend).staging_bytes);
    CHECK(Contains(ToString(statistics), "weights") && Contains(memory.GetStatistics(), "weights"));
    CHECK(Contains(ToJson(statistics), "\"live_bytes\""));

    std::ostringstream printed;
    std::streambuf* const output = std::cout.rdbuf(printed.rdbuf());
    memory.PrintStatistics();
    std::cout.rdbuf(output);
    CHECK(Contains(printed.str(), "weights"));

    PoolStatistics split;
    split.free_bytes = 4;
    split.largest_free_block = 1;
    CHECK(split.GetFragmentation() == 0.75);
    ByType<int> numbers;
    numbers[MemoryType::Host] = 5;
    CHECK(numbers.values[1] == 5 && std::as_const(numbers)[MemoryType::Host] == 5);
}

void UseBuffer(IMemoryBuffer& buffer, MemoryType type, IBackend& backend) {
    CHECK(buffer.GetSize() == 64 && buffer.GetType() == type && KeepsBytes(buffer));
    GPUBuffer other(&backend, 64);
    std::array<char, 3> text{};
    CHECK(buffer.CopyToDevice(other, 64) && Read(other) == MakeBytes(64));
    CHECK(buffer.CopyFromHost("ab", 3, 8) && buffer.CopyToDevice(other, 3, 8, 20));
    CHECK(other.CopyToHost(text.data(), 3, 20) && std::string(text.data()) == "ab");

    const IMemoryBuffer& constant = buffer;
    void* const address = buffer.GetDevicePointer();
    CHECK(address != nullptr && constant.GetDevicePointer() == address);
    CHECK(buffer.Data() == address && buffer.Data<char>() == address);
    CHECK(constant.Data() == address && constant.Data<char>() == address);
    if (type == MemoryType::Device) {
        CHECK(!buffer.Map() && TakeErrors() == 1 && buffer.GetMappedPointer() == nullptr);
        CHECK(buffer.GetCLMem() == (backend.GetType() == BackendType::OPENCL ? address : nullptr));
    } else {
        buffer.Unmap();
        CHECK(buffer.GetMappedPointer() == nullptr);
        CHECK(buffer.Map() && buffer.GetMappedPointer() == address &&
              buffer.Data<char>()[8] == 'a');
    }
    if (type == MemoryType::Host) {
        CHECK_THROWS(InvalidArgument, DeviceAccess(buffer));
        return;
    }
    const Stream stream(backend);
    {
        const DeviceAccess own(buffer);
        const DeviceAccess access(buffer, stream);
        CHECK(own.Data() == address && access.Data<char>() == address);
        CHECK(buffer.Data(stream) == address && buffer.Data<char>(stream) == address);
        CHECK(access.GetCLMem() == buffer.GetCLMemFor(stream));
        FillAsync(buffer, 64, std::uint8_t{9}, stream);
    }
    // The test's time limit ends a poll that never comes true.
    while (!buffer.IsReady() || !stream.IsIdle()) buffer.Wait();
    CHECK(Read(buffer) == Bytes(64, 9));
}

void UseBuffers(IBackend& backend) {
    MemoryManager memory(&backend);
    const Stream stream(backend);
    UseBuffer(*memory.AllocateBuffer(64), MemoryType::Device, backend);
    UseBuffer(*memory.AllocateBuffer(64, stream), MemoryType::Device, backend);
    for (const MemoryType type : backend.GetDeviceInfo().memory_types) {
        const std::shared_ptr<IMemoryBuffer> pooled = memory.AllocateBuffer(64, type);
        CHECK((std::dynamic_pointer_cast<SVMBuffer>(pooled) != nullptr) ==
              (type == MemoryType::SVM));
        CHECK((std::dynamic_pointer_cast<GPUBuffer>(pooled) != nullptr) ==
              (type != MemoryType::SVM));
        UseBuffer(*pooled, type, backend);
        GPUBuffer direct(&backend, 64, type);
        UseBuffer(direct, type, backend);
        CHECK(Read(*memory.AllocateBuffer(8, {type, stream, MemoryFlags::Zeroed})) == Bytes(8, 0));
    }
    const bool portable = backend.GetDeviceInfo().portable_pinned;
    const unsigned flags = MemoryFlags::WriteCombined | (portable ? MemoryFlags::Portable : 0);
    CHECK(KeepsBytes(*memory.AllocateBuffer(64, {MemoryType::Shared, {}, flags})));
}

void UseSvm(IBackend& backend) {
    static_assert(std::is_same_v<SVMCapabilities::Type, SVMType>);
    static_assert(std::string_view(ToString(SVMType::CoarseGrain)) == "coarse-grain");
    CHECK(SVMCapabilities::Get(nullptr).GetBestSVMType() == SVMType::None);
    CHECK(SVMCapabilities{true, true, true, true, false}.GetBestSVMType() ==
          SVMType::FineGrainSystem);
    const SharingSupport& sharing = backend.GetDeviceInfo().sharing;
    const SVMCapabilities has = SVMCapabilities::Of(backend.GetDeviceInfo());
    CHECK(has.supports_coarse_grain == sharing.coarse_grain);
    CHECK(has.supports_fine_grain == sharing.fine_grain && has.supports_atomic == sharing.atomics);
    CHECK(has.supports_fine_grain_system == sharing.system);
    CHECK(SVMCapabilities::Get(&backend).HasSVM() == has.supports_svm);
    CHECK(SVMBuffer::IsSupported(&backend) == has.supports_svm);
    if (!has.HasSVM()) {
        CHECK_THROWS(Unsupported, SVMBuffer(&backend, 64));
        return;
    }
    MemoryManager memory(&backend);
    const std::shared_ptr<SVMBuffer> best = memory.AllocateSVM(64);
    CHECK(best->GetSVMType() == (sharing.fine_grain ? SVMType::FineGrain : SVMType::CoarseGrain));
    CHECK(memory.AllocateSVM(64, MemoryFlags::CoarseGrain)->GetSVMType() == SVMType::CoarseGrain);
    SVMBuffer direct(&backend, 64);
    UseBuffer(direct, MemoryType::SVM, backend);
    for (const auto& [flag, offered] : {std::pair{MemoryFlags::FineGrain, sharing.fine_grain},
                                        {MemoryFlags::Atomics, sharing.atomics},
                                        {MemoryFlags::System, sharing.system}}) {
        const unsigned flags = flag;
        CHECK(Throws<Unsupported>([&] { SVMBuffer(&backend, 64, flags).Wait(); }) != offered);
    }

    // Whether a driver acts on a hint is its own affair, but the contents stay.
    const Stream stream(backend);
    CHECK(KeepsBytes(*best));
    ByteRange range;
    range.offset = 16;
    range.bytes = 32;
    Advise(*best, Advice::ReadMostly);
    Advise(*best, Advice::PreferredLocation, Location::Host);
    Advise(*best, Advice::AccessedBy, Location::Device, range);
    Advise(*best, Advice::Reset);
    Prefetch(*best, Location::Device);
    Prefetch(*best, Location::Host, stream, range);
    CHECK(Read(*best) == MakeBytes(64));
    CHECK_THROWS(InvalidArgument, Prefetch(*best, Location::Host, stream, ByteRange{60, 5}));
}

void UseTypedBuffers(IBackend& backend) {
    using Ints = std::vector<int>;
    MemoryManager memory(&backend);
    const Stream stream(backend);
    Buffer<int> device;
    CHECK(device.GetCount() == 0 && BufferView<int>().Data() == nullptr);
    device = Buffer<int>(memory, Ints{1, 2, 3, 4});
    CHECK(device.GetCount() == 4 && device.GetSize() == 16 && device->GetSize() == 16);
    CHECK(device.Share().get() == &*device && &device.GetBuffer() == &*device);
    CHECK(Buffer<int>(memory, 3)->GetType() == MemoryType::Device);
    CHECK(Buffer<int>(memory, Ints{7}, MemoryType::Host).Data()[0] == 7);
    CHECK(Buffer<int>(memory, 2, {MemoryType::Device, stream, MemoryFlags::Zeroed}).ToVector() ==
          Ints(2, 0));

    Buffer<int> made(memory, 4, MemoryType::Shared);
    const Buffer<int> shared(std::move(made));
    shared.CopyFrom(device);
    const BufferView<int> tail = shared.View(2);
    CHECK(tail.GetByteOffset() == 8 && tail.ToVector() == Ints{3, 4});
    CHECK(tail.Data() == shared.Data() + 2 && tail.Data(stream) == tail.Data());
    tail.CopyFrom(std::array<int, 2>{8, 9});
    tail.CopyTo(device.View(0, 2));
    device.View(3).Fill(-1);
    Ints back(4);
    BufferView<int>(*device).CopyTo(back);
    CHECK(back == Ints{8, 9, 3, -1});
    Copy(shared.View(0, 1), device.View(3), sizeof(int));
    CHECK_THROWS(InvalidArgument, device.View(5));

    Mapping<int> first = shared.Map();
    const Mapping<int> whole(std::move(first));
    const Mapping<const int> part(*shared, 1, 2);
    static_assert(std::is_same_v<Mapping<const int>::value_type, int>);
    const Mapping<int>::iterator begin = whole.begin();  // NOLINT(misc-misplaced-const)
    whole[1] = 5;
    CHECK(std::accumulate(begin, whole.end(), 0) == -1 + 5 + 8 + 9);
    CHECK(!part.empty() && part.size() == 2 && part.data() == whole.data() + 1);
}

template <std::size_t kAlignment>
struct alignas(kAlignment) Node : Managed {
    Node() {
        if (refuse) throw InvalidArgument("the constructor refuses");
    }
    static inline bool refuse = false;
    int value = 7;
};

/// Every form of Managed's `new` and `delete`, those for a constructor that throws included.
template <typename Object>
void UseManaged(Arena& arena) {
    const std::unique_ptr<Object> one(new Object);
    const std::unique_ptr<Object[]> many(new Object[2]);
    const std::unique_ptr<Object> placed(new (arena) Object);
    const std::unique_ptr<Object[]> many_placed(new (arena) Object[2]);
    for (const Object* const object : {one.get(), &many[1], placed.get(), &many_placed[1]})
        CHECK(object->value == 7 && IsAligned(object, alignof(Object)));
    one->value = 0;
    CHECK((new (static_cast<void*>(one.get())) Object)->value == 7);
    Object::refuse = true;
    CHECK_THROWS(InvalidArgument, std::unique_ptr<Object>(new (arena) Object));
    CHECK_THROWS(InvalidArgument, std::unique_ptr<Object[]>(new (arena) Object[2]));
    Object::refuse = false;
}

void UseArenas(IBackend& backend) {
    MemoryManager memory(&backend);
    if (!backend.GetDeviceInfo().Supports(MemoryType::Unified)) {
        CHECK_THROWS(Unsupported, Arena(memory));
        return;
    }
    Arena arena(memory);
    Arena pinned(memory, MemoryType::Shared, MemoryFlags::Mapped);
    CHECK(&arena.GetBackend() == &backend && arena.is_equal(arena) && !arena.is_equal(pinned));
    const std::pmr::vector<int> polymorphic(10, 1, &pinned);
    CHECK(memory.GetSnapshot().types[MemoryType::Shared].live_bytes >= 40);

    using Allocator = ArenaAllocator<int>;
    static_assert(std::is_same_v<Allocator::value_type, int>);
    static_assert(Allocator::propagate_on_container_move_assignment::value);
    static_assert(Allocator::propagate_on_container_swap::value);
    const std::vector<int, Allocator> values(100, 2, arena);
    ArenaAllocator<char> rebound(values.get_allocator());
    CHECK(&rebound.GetArena() == &arena && rebound == Allocator(arena));
    CHECK(rebound != Allocator(pinned));
    rebound.deallocate(rebound.allocate(10), 10);
    const ArenaPtr<std::pair<int, int>> pair = MakeUnique<std::pair<int, int>>(arena, 3, 4);
    const ArenaDelete<std::pair<int, int>>& deleter = pair.get_deleter();
    CHECK(deleter.arena == &arena);
    const Stream stream(backend);
    {
        const ArenaAccess own(arena);
        const ArenaAccess access(arena, stream);
        CHECK(!own.GetPointers().empty() && access.GetPointers() == own.GetPointers());
    }
    CHECK(values.back() == 2 && pair->second == 4 && polymorphic.back() == 1);

    CHECK(SetDefaultArena(&arena) == nullptr && &GetDefaultArena() == &arena);
    UseManaged<Node<8>>(pinned);
    UseManaged<Node<128>>(pinned);
    CHECK(SetDefaultArena(nullptr) == &arena);
    CHECK(GetDefaultArena().GetBackend().GetType() == backend.GetType());
}

void UseAdvisor(IBackend& backend) {
    DeviceConditions conditions{{}, kGiB, false};
    conditions.device.memory_types.assign(kMemoryTypes.begin(), kMemoryTypes.end());
    conditions.device.sharing.fine_grain = true;
    conditions.free_bytes = 2 * kGiB;
    conditions.write_combined_is_faster = true;
    UsageProfile usage;
    usage.bytes = 100 * kMiB;
    usage.pattern = AccessPattern::Sequential;
    usage.host = HostAccess::WritesOnly;
    usage.reuse = 10;
    usage.real_time = true;
    usage.gpus = 1;
    const Recommendation bulk = RecommendMemory(usage, conditions);
    CHECK(bulk.type == MemoryType::Device && bulk.delivery == Delivery::PinnedCopies);
    CHECK(bulk.flags == 0 && bulk.host_flags == MemoryFlags::WriteCombined && !bulk.reason.empty());
    CHECK(RecommendMemory({kKiB, AccessPattern::Random, HostAccess::Reads, 1, false, 1}, conditions)
              .delivery == Delivery::KeepOnHost);

    MemoryManager memory(&backend);
    const Recommendation scratch =
        RecommendMemory({kMiB, AccessPattern::Sparse, HostAccess::Never}, memory);
    CHECK(scratch.type == MemoryType::Device && scratch.delivery == Delivery::InPlace);
    CHECK(KeepsBytes(*AllocateRecommended(memory, 100, scratch)));
    const Recommendation mine{MemoryType::Shared, 0, Delivery::InPlace, 0, "It is my choice."};
    CHECK(AllocateRecommended(memory, 100, mine)->GetType() == MemoryType::Shared);
}

}  // namespace

void UseMemory(IBackend& backend, const std::string& folder) {
    UseRawMemory(backend);
    UseOptions(backend, folder);
    UseStatistics(backend);
    UseBuffers(backend);
    UseSvm(backend);
    UseTypedBuffers(backend);
    UseArenas(backend);
    UseAdvisor(backend);
}

}  // namespace api
