// A warm buffer, through each door, must not call the host's allocator.

#include <cstdio>
#include <cstdlib>
#include <functional>

#include "DrvGPU/drv_gpu.hpp"

namespace {

thread_local std::size_t calls = 0;

void* Obtain(std::size_t bytes, std::size_t alignment) {
    ++calls;
    void* pointer = nullptr;
    if (posix_memalign(&pointer, alignment, bytes + 1) != 0) throw std::bad_alloc();
    return pointer;
}

/// Prints, and gives 1, if `step` calls operator new once it is warm.
int Check(const char* door, const std::function<void()>& step) {
    for (int i = 0; i < 300; ++i) step();
    const std::size_t before = calls;
    for (int i = 0; i < 300; ++i) step();
    if (calls == before) return 0;
    std::printf("%s: %zu calls of operator new in 300 steps\n", door, calls - before);
    return 1;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the library's are reserved.
void* operator new(std::size_t bytes) {
    return Obtain(bytes, alignof(std::max_align_t));
}
void* operator new(std::size_t bytes, std::align_val_t alignment) {
    return Obtain(bytes, static_cast<std::size_t>(alignment));
}
void operator delete(void* pointer) noexcept {
    std::free(pointer);
}
void operator delete(void* pointer, std::size_t /*bytes*/) noexcept {
    std::free(pointer);
}
void operator delete(void* pointer, std::align_val_t /*alignment*/) noexcept {
    std::free(pointer);
}
void operator delete(void* pointer, std::size_t /*bytes*/,
                     std::align_val_t /*alignment*/) noexcept {
    std::free(pointer);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

int main() try {
    using namespace drv_gpu_lib;
    if (ProbeBackend(BackendType::AUTO).devices.empty()) return 77;
    const DrvGPU gpu(CreateBackend(BackendType::AUTO));
    MemoryManager& memory = gpu.GetMemoryManager();
    const Stream stream(gpu.GetBackend());
    const StreamRef handle = StreamRef::FromNative(stream.GetNative());
    if (calls == 0) {
        std::puts("operator new is not ours");
        return 1;
    }

    int failed = 0;
    failed += Check("the default stream", [&] { static_cast<void>(memory.AllocateBuffer(kMiB)); });
    failed += Check("a Stream", [&] { static_cast<void>(memory.AllocateBuffer(kKiB, stream)); });
    failed += Check("a handle", [&] { static_cast<void>(memory.AllocateBuffer(kKiB, handle)); });
    failed += Check("Buffer<T>", [&] { const Buffer<float> values(memory, 1000); });
    std::vector<std::shared_ptr<IMemoryBuffer>> many(500);
    failed += Check("many at once", [&] {
        for (auto& buffer : many) buffer = memory.AllocateBuffer(kKiB, stream);
        for (auto& buffer : many) buffer.reset();
    });
    const ScopedTag tag("weights");
    failed += Check("a tag", [&] { static_cast<void>(memory.AllocateBuffer(kMiB)); });
    // Elsewhere the driver's own events come from the heap.
    if (gpu.GetBackend().GetType() == BackendType::CPU) {
        failed += Check("Shared memory", [&] {
            static_cast<void>(memory.AllocateBuffer(kMiB, MemoryType::Shared));
        });
    }
    return failed;
} catch (const std::exception& error) {
    std::puts(error.what());
    return 1;
}
