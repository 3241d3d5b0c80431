#include "DrvGPU/memory/migration.hpp"

namespace drv_gpu_lib {
namespace {

/// Checks the call and fills in the range. Null for a class that is not ours.
detail::Storage* FindMigratable(IMemoryBuffer& buffer, ByteRange& range) {
    detail::RequireRunningProcess();
    const MemoryType type = buffer.GetType();
    if (type != MemoryType::SVM && type != MemoryType::Unified) {
        throw InvalidArgument(std::string(ToString(type)) +
                              " memory does not migrate; SVM and Unified do");
    }
    range.bytes = detail::CountBytes(range, buffer.GetSize());
    return detail::GetStorage(buffer);
}

std::byte* GetAddress(const detail::Storage& storage, ByteRange range) noexcept {
    return static_cast<std::byte*>(storage.GetBlock().pointer) + range.offset;
}

}  // namespace

bool Prefetch(IMemoryBuffer& buffer, Location location, StreamRef stream, ByteRange range) {
    detail::Storage* const storage = FindMigratable(buffer, range);
    if (storage == nullptr) return false;
    // Where devices share one address space, the stream may be another device's.
    IBackend* backend = stream.GetBackend();
    const void* const space = storage->GetDevice().GetTraits().address_space;
    if (backend == nullptr || space == nullptr ||
        detail::DeviceContext::Of(*backend).GetTraits().address_space != space) {
        backend = &storage->GetBackend();
    }
    const auto timeline = stream.Resolve(*backend);
    auto* const driver = backend->Find<IMigration>();
    if (driver == nullptr || range.bytes == 0 ||
        (storage->GetBlock().mapping != nullptr && storage->IsMapped()))
        return false;
    storage->Use(timeline);
    return driver->Prefetch(timeline->GetQueue(), GetAddress(*storage, range), range.bytes,
                            location);
}

bool Advise(IMemoryBuffer& buffer, Advice advice, Location location, ByteRange range) {
    if (advice > Advice::Reset) throw InvalidArgument("there is no such Advice");
    detail::Storage* const storage = FindMigratable(buffer, range);
    auto* const driver = storage == nullptr ? nullptr : storage->GetBackend().Find<IMigration>();
    if (driver == nullptr || range.bytes == 0) return false;
    storage->MarkAdvised();
    return driver->Advise(GetAddress(*storage, range), range.bytes, advice, location);
}

}  // namespace drv_gpu_lib
