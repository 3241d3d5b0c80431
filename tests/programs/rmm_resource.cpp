// RMM's own containers and adaptors on an RmmResource. RMM needs C++20 and its own CCCL, so this is
// a program of its own.

#include "DrvGPU/interop/rmm.hpp"

#include <cuda_runtime_api.h>
#include <rmm/cuda_stream.hpp>
#include <rmm/device_buffer.hpp>
#include <rmm/device_uvector.hpp>
#include <rmm/mr/failure_callback_resource_adaptor.hpp>
#include <rmm/mr/limiting_resource_adaptor.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#include <rmm/mr/statistics_resource_adaptor.hpp>
#include <rmm/mr/tracking_resource_adaptor.hpp>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <future>
#include <iostream>
#include <numeric>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"

namespace drv_gpu_lib {
namespace {

static_assert(cuda::mr::resource_with<RmmResource, cuda::mr::device_accessible>);

using Words = std::vector<std::uint32_t>;

constexpr std::size_t kPiB = kGiB * kMiB;
constexpr auto kNonBlocking = rmm::cuda_stream::flags::non_blocking;

void Check(bool holds, const std::string& claim) {
    if (!holds) throw std::runtime_error("it is not true that " + claim);
}

void CheckCuda(cudaError_t result) {
    if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

/// The message of the Error that `action` must throw.
template <typename Error, typename Action>
std::string CatchMessage(const Action& action) {
    try {
        action();
    } catch (const Error& error) {
        return error.what();
    }
    throw std::runtime_error("a call that must throw did not");
}

Words CountFrom(std::uint32_t first, std::size_t count) {
    Words words(count);
    std::iota(words.begin(), words.end(), first);
    return words;
}

Words Download(const void* device, std::size_t count, cuda::stream_ref stream) {
    Words words(count);
    CheckCuda(cudaMemcpyAsync(words.data(), device, count * sizeof(std::uint32_t),
                              cudaMemcpyDeviceToHost, stream.get()));
    stream.sync();
    return words;
}

/// Passes data through a chain of containers. Each is freed while the copy from it may be pending,
/// so memory that another stream got too early would show in the result.
void PassThroughContainers(const AnyRmmResource& resource, cuda::stream_ref stream,
                           std::uint32_t seed) {
    const std::size_t count = 1 + (seed * 7919 % 200'000);
    const std::size_t bytes = count * sizeof(std::uint32_t);
    const Words words = CountFrom(seed << 20U, count);
    rmm::device_buffer buffer(words.data(), bytes, stream, resource);
    for (int i = 0; i < 4; ++i) buffer = rmm::device_buffer(buffer, stream, resource);

    rmm::device_uvector<std::uint32_t> vector(count, stream, resource);
    CheckCuda(cudaMemcpyAsync(vector.data(), buffer.data(), bytes, cudaMemcpyDeviceToDevice,
                              stream.get()));
    buffer = rmm::device_buffer(0, stream, resource);
    vector.resize(2 * count, stream);
    vector.resize(count, stream);
    vector.shrink_to_fit(stream);
    Check(reinterpret_cast<std::uintptr_t>(vector.data()) % rmm::CUDA_ALLOCATION_ALIGNMENT == 0,
          "a vector has RMM's alignment");
    Check(Download(vector.data(), count, stream) == words, "the data survives the containers");
}

/// Each thread takes turns on two streams of its own and on both default streams.
void UseOnThreads(const AnyRmmResource& resource) {
    constexpr std::uint32_t kThreads = 8;
    constexpr std::uint32_t kRounds = 24;
    std::vector<std::future<void>> threads;
    threads.reserve(kThreads);
    for (std::uint32_t thread = 0; thread < kThreads; ++thread) {
        threads.push_back(std::async(std::launch::async, [&resource, thread] {
            CheckCuda(cudaSetDevice(0));
            const rmm::cuda_stream blocking;
            const rmm::cuda_stream non_blocking(kNonBlocking);
            const std::vector<cudaStream_t> streams = {blocking.value(), non_blocking.value(),
                                                       cudaStreamPerThread, nullptr};
            for (std::uint32_t round = 0; round < kRounds; ++round) {
                PassThroughContainers(resource, streams[round % streams.size()],
                                      (thread * kRounds) + round);
            }
        }));
    }
    for (std::future<void>& thread : threads) thread.get();
}

void ScopeMakesUsCurrentAndRestores(MemoryManager& memory) {
    const rmm::cuda_stream stream;
    std::optional<rmm::device_buffer> survivor;
    {
        const ScopedRmmResource scope(memory);
        rmm::device_uvector<float> numbers(1000, stream);
        Check(memory.Owns(numbers.data()), "RMM's default resource draws on the manager");
        survivor = numbers.release();
        UseOnThreads(rmm::mr::get_current_device_resource_ref());
    }
    const rmm::device_buffer later(kKiB, stream);
    Check(!memory.Owns(later.data()), "the previous resource is back");
    Check(memory.Owns(survivor->data()), "a buffer outlives the scope");
}

void SharedManagerLivesAsLongAsItsBuffers(MemoryManager& memory) {
    const rmm::cuda_stream stream;
    auto shared = std::make_shared<MemoryManager>(&memory.GetBackend());
    const std::weak_ptr<MemoryManager> watched = shared;
    AnyRmmResource previous = SetRmmResource(std::move(shared));
    {
        const Words words = CountFrom(1, 1000);
        const rmm::device_buffer buffer(words.data(), words.size() * sizeof words[0], stream);
        rmm::mr::set_current_device_resource(std::move(previous));
        Check(!watched.expired() && watched.lock()->Owns(buffer.data()),
              "a buffer keeps its manager alive");
        Check(Download(buffer.data(), words.size(), stream) == words, "its data is intact");
    }
    Check(watched.expired(), "the manager goes with its last buffer");
}

void BufferMovesToAnotherThreadAndStream(MemoryManager& memory) {
    const rmm::cuda_stream producer(kNonBlocking);
    const Words words = CountFrom(7, kMiB);
    rmm::device_buffer buffer(words.data(), words.size() * sizeof words[0], producer,
                              RmmResource(memory));
    producer.synchronize();
    std::async(std::launch::async, [&] {
        CheckCuda(cudaSetDevice(0));
        const rmm::cuda_stream consumer(kNonBlocking);
        buffer.set_stream(consumer);
        const rmm::device_buffer copy(buffer, consumer, RmmResource(memory));
        buffer = rmm::device_buffer();
        Check(Download(copy.data(), words.size(), consumer) == words, "the consumer has the data");
    }).get();
}

void AdaptorsCountWhatTheManagerCounts(MemoryManager& memory) {
    const rmm::mr::statistics_resource_adaptor statistics{RmmResource(memory)};
    const rmm::mr::tracking_resource_adaptor tracking{AnyRmmResource(statistics)};
    UseOnThreads(tracking);
    const rmm::cuda_stream stream;
    const rmm::device_buffer live(kMiB, stream, tracking);
    Check(tracking.get_outstanding_allocations().size() == 1, "one allocation is tracked");
    Check(tracking.get_allocated_bytes() == memory.GetCurrentMemoryUsage(), "live bytes agree");
    Check(static_cast<std::size_t>(statistics.get_bytes_counter().total) ==
              memory.GetTotalAllocatedBytes(),
          "total bytes agree");
}

void LimitHolds(MemoryManager& memory) {
    const rmm::mr::limiting_resource_adaptor limited(RmmResource(memory), 256 * kMiB);
    UseOnThreads(limited);
    const rmm::cuda_stream stream;
    const rmm::device_buffer most(200 * kMiB, stream, limited);
    CatchMessage<rmm::out_of_memory>(
        [&] { return rmm::device_buffer(100 * kMiB, stream, limited); });
    Check(memory.GetCurrentMemoryUsage() == most.size(), "the refused request took nothing");
}

void PoolGrowsOnTop(MemoryManager& memory) {
    const rmm::mr::pool_memory_resource pool(RmmResource(memory), kMiB);
    UseOnThreads(pool);
    Check(pool.pool_size() > kMiB, "RMM's pool has grown");
    Check(pool.pool_size() == memory.GetCurrentMemoryUsage(), "all of it is the manager's");
}

void AlignmentAndEmptyRequestsAreServed(MemoryManager& memory) {
    RmmResource resource(memory);
    const rmm::cuda_stream stream;
    const rmm::device_buffer first(1, stream, resource);
    void* const aligned = resource.allocate(stream, 1000, 64 * kKiB);
    Check(reinterpret_cast<std::uintptr_t>(aligned) % (64 * kKiB) == 0, "the block is aligned");
    resource.deallocate(stream, aligned, 1000, 64 * kKiB);
    resource.deallocate(stream, resource.allocate(stream, 0), 0);
    void* const for_any_stream = resource.allocate_sync(kKiB);
    Check(memory.Owns(for_any_stream), "a synchronous allocation is the manager's");
    resource.deallocate_sync(for_any_stream, kKiB);
}

void ExhaustionThrowsRmmsErrorWithOurMessage(MemoryManager& memory) {
    const ScopedRmmResource scope(memory);
    const rmm::cuda_stream stream;
    const std::string device = memory.GetBackend().Describe();
    for (const std::string& message :
         {CatchMessage<rmm::out_of_memory>([&] { return rmm::device_buffer(kPiB, stream); }),
          CatchMessage<rmm::out_of_memory>(
              [&] { return RmmResource(memory).allocate_sync(kPiB); })}) {
        Check(message.find(FormatBytes(kPiB)) != std::string::npos &&
                  message.find(device) != std::string::npos,
              "this names the request and the device: " + message);
    }
    PassThroughContainers(rmm::mr::get_current_device_resource_ref(), stream, 1);
}

/// cuDF spills in this way: its callback frees a buffer, and asks for another try.
void FailureCallbackCanSpill(MemoryManager& memory) {
    memory.SetBudget(96 * kMiB);
    const rmm::cuda_stream stream;
    std::optional<rmm::device_buffer> spillable(std::in_place, 64 * kMiB, stream,
                                                RmmResource(memory));
    const auto spill = [&](std::size_t /*bytes*/, void* /*argument*/) {
        return std::exchange(spillable, std::nullopt).has_value();
    };
    const rmm::mr::failure_callback_resource_adaptor<> spilling(RmmResource(memory), spill,
                                                                nullptr);
    const rmm::device_buffer wanted(64 * kMiB, stream, spilling);
    Check(!spillable && memory.Owns(wanted.data()), "spilling made room");
    CatchMessage<rmm::out_of_memory>(
        [&] { return rmm::device_buffer(64 * kMiB, stream, spilling); });
}

void OtherManagersAreRefused() {
    const std::shared_ptr<IBackend> backend = CreateBackend(BackendType::CPU);
    MemoryManager memory(backend.get());
    CatchMessage<InvalidArgument>([&] { const ScopedRmmResource scope(memory); });
    CatchMessage<InvalidArgument>([] { SetRmmResource(nullptr); });
}

struct Case {
    const char* name;
    void (*run)(MemoryManager&);
};

/// Each case gets a manager of its own, and must leave it empty with no error reported.
bool Passes(const Case& one, IBackend& backend) {
    std::atomic<bool> reported{false};
    const ErrorHandler handler = SetErrorHandler([&](std::string_view message) {
        reported = true;
        std::cerr << message << '\n';
    });
    bool passed = false;
    try {
        MemoryManager memory(&backend);
        one.run(memory);
        memory.Synchronize();
        Check(memory.GetAllocationCount() == 0, "all memory came back");
        Check(!reported, "the error handler heard nothing");
        passed = true;
    } catch (const std::exception& error) {
        std::cerr << error.what() << '\n';
    }
    SetErrorHandler(handler);
    std::cerr << (passed ? "passed: " : "FAILED: ") << one.name << '\n';
    return passed;
}

int RunAll() {
    OtherManagersAreRefused();
    if (const BackendStatus status = ProbeBackend(BackendType::CUDA); status.devices.empty()) {
        std::cerr << "no GPU: " << status.reason << '\n';
        // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing changes the environment.
        const char* const required = std::getenv("DRVGPU_TEST_REQUIRE");
        return required != nullptr && std::string_view(required).find("cuda") != std::string::npos
                   ? 1
                   : 77;
    }
    const std::shared_ptr<IBackend> backend = CreateBackend(BackendType::CUDA);
    const std::vector<Case> cases = {{"scope", ScopeMakesUsCurrentAndRestores},
                                     {"shared manager", SharedManagerLivesAsLongAsItsBuffers},
                                     {"hand-over", BufferMovesToAnotherThreadAndStream},
                                     {"statistics and tracking", AdaptorsCountWhatTheManagerCounts},
                                     {"limit", LimitHolds},
                                     {"pool on top", PoolGrowsOnTop},
                                     {"alignment", AlignmentAndEmptyRequestsAreServed},
                                     {"1 PiB", ExhaustionThrowsRmmsErrorWithOurMessage},
                                     {"spilling", FailureCallbackCanSpill}};
    bool passed = true;
    for (const Case& one : cases) passed = Passes(one, *backend) && passed;
    // RMM's table then destroys this manager while the process exits.
    SetRmmResource(std::make_shared<MemoryManager>(backend.get()));
    PassThroughContainers(rmm::mr::get_current_device_resource_ref(), cudaStreamLegacy, 1);
    return passed ? 0 : 1;
}

}  // namespace
}  // namespace drv_gpu_lib

int main() {
    try {
        return drv_gpu_lib::RunAll();
    } catch (const std::exception& error) {
        std::cerr << error.what() << '\n';
        return 1;
    }
}
