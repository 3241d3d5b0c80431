#include <cstring>

#include "tools/check/check.hpp"
#include "tools/check/sample.hpp"

namespace drv_gpu_lib::check {
namespace {

constexpr std::size_t kMappedBytes = (64 * kKiB) + 1;

/// All are live at once, so that blocks which overlap spoil each other.
void CheckBlocks(MemoryManager& memory, const AllocationOptions& options) {
    std::vector<Sample> samples;
    for (const std::size_t size : {std::size_t{1}, kKiB - 1, kKiB, (64 * kKiB) + 1, kMiB + 3})
        samples.emplace_back(memory, size, options);
    for (const Sample& sample : samples) sample.Verify("written and read back");
}

void CheckZeroed(MemoryManager& memory, AllocationOptions options) {
    Sample(memory, kMappedBytes, options).Verify("written and read back");
    memory.Synchronize();  // That block, which is not zero, can now serve the next request.
    options.flags |= MemoryFlags::Zeroed;
    ExpectContents(*memory.AllocateBuffer(kMappedBytes, options), Bytes(kMappedBytes), "Zeroed");
}

/// The host uses the memory in place, and the device's copies stand in for a kernel.
void CheckBothSides(MemoryManager& memory, const AllocationOptions& options) {
    const auto buffer = memory.AllocateBuffer(kMappedBytes, options);
    void* const address = buffer->GetMappedPointer();
    Expect(address != nullptr, "a new buffer is not mapped");
    const Bytes from_host = MakeBytes(kMappedBytes);
    std::memcpy(address, from_host.data(), kMappedBytes);
    Sample from_device(memory, kMappedBytes);
    Sample seen(memory, kMappedBytes);
    {
        const DeviceAccess access(*buffer);
        CopyAsync(seen.To(), *buffer, kMappedBytes);
        CopyAsync(*buffer, from_device.From(), kMappedBytes);
    }
    Expect(buffer->GetMappedPointer() == address, "the host's address changed");
    ExpectBytes(address, from_device.GetExpected(), "the device's writes, seen by the host");
    ExpectContents(seen.From(), from_host, "the host's writes, seen by the device");
}

void CheckKind(const Subject& subject, MemoryType type, unsigned flags) {
    RequireMemory(*subject.backend, type, flags);
    MemoryManager memory(subject.backend.get(), GetCheckMemoryOptions());
    CheckBlocks(memory, {type, {}, flags});
    CheckBlocks(memory, {type, {}, flags | MemoryFlags::Dedicated});
    CheckZeroed(memory, {type, {}, flags});
    if (type != MemoryType::Device && type != MemoryType::Host)
        CheckBothSides(memory, {type, {}, flags});
    memory.Trim();
    Expect(memory.GetReservedMemory() == 0,
           FormatBytes(memory.GetReservedMemory()) + " are still reserved after Trim");
}

void CheckPrefetch(const Subject& subject) {
    RequireMemory(*subject.backend, MemoryType::Unified);
    MemoryManager memory(subject.backend.get(), GetCheckMemoryOptions());
    const Sample sample(memory, kMiB, {MemoryType::Unified});
    bool moved = false;
    for (const Location location : {Location::Device, Location::Host}) {
        const DeviceAccess access(sample.GetBuffer());
        moved = Prefetch(sample.GetBuffer(), location) || moved;
        sample.Verify("after Prefetch");
    }
    if (!moved) throw NotApplicable("the driver does not move pages");
}

}  // namespace

std::vector<Check> ListMemoryChecks() {
    std::vector<Check> checks;
    const auto add = [&](const std::string& name, MemoryType type, unsigned flags) {
        checks.push_back(
            {"memory", name, [=](const Subject& subject) { CheckKind(subject, type, flags); }});
    };
    for (const MemoryType type : kMemoryTypes) add(ToString(type), type, MemoryFlags::Default);
    add("write-combined Shared", MemoryType::Shared, MemoryFlags::WriteCombined);
    add("portable Shared", MemoryType::Shared, MemoryFlags::Portable);
    add("coarse-grain SVM", MemoryType::SVM, MemoryFlags::CoarseGrain);
    add("fine-grain SVM", MemoryType::SVM, MemoryFlags::FineGrain);
    add("system SVM", MemoryType::SVM, MemoryFlags::System);
    checks.push_back({"memory", "Prefetch", CheckPrefetch});
    return checks;
}

}  // namespace drv_gpu_lib::check
