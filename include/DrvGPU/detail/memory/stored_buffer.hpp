#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include "DrvGPU/memory/copy.hpp"
#include "DrvGPU/memory/i_memory_buffer.hpp"

namespace drv_gpu_lib::detail {

/// IMemoryBuffer over a Storage: what all of the library's buffer classes have in common.
class StoredBuffer : public IMemoryBuffer {
public:
    explicit StoredBuffer(StoragePtr storage) noexcept : storage_(std::move(storage)) {}
    StoredBuffer(const StoredBuffer&) = delete;
    StoredBuffer& operator=(const StoredBuffer&) = delete;
    ~StoredBuffer() override = default;

    [[nodiscard]] std::size_t GetSize() const override { return storage_->GetSize(); }
    [[nodiscard]] MemoryType GetType() const override { return storage_->GetType(); }
    [[nodiscard]] void* GetDevicePointer() override { return storage_->TakePointer(); }
    [[nodiscard]] const void* GetDevicePointer() const override { return storage_->TakePointer(); }

    bool CopyFromHost(const void* data, std::size_t size, std::size_t offset = 0) override {
        return Attempt("CopyFromHost", [&] { Copy({*this, offset}, data, size); });
    }
    bool CopyToHost(void* data, std::size_t size, std::size_t offset = 0) override {
        return Attempt("CopyToHost", [&] { Copy(data, {*this, offset}, size); });
    }
    bool CopyToDevice(IMemoryBuffer& dst, std::size_t size, std::size_t src_offset = 0,
                      std::size_t dst_offset = 0) override {
        return Attempt("CopyToDevice", [&] { Copy({dst, dst_offset}, {*this, src_offset}, size); });
    }

    bool Map() override {
        return Attempt("Map", [&] { storage_->Map(); });
    }
    void Unmap() override {
        Attempt("Unmap", [&] { storage_->Unmap(); });
    }
    [[nodiscard]] void* GetMappedPointer() override { return storage_->TakeMappedPointer(); }

    void Wait() override { storage_->Wait(); }
    /// After a device fault this reports it and gives true, so that a polling loop ends; Wait then
    /// throws.
    [[nodiscard]] bool IsReady() const override {
        bool ready = true;
        Attempt("IsReady", [&] { ready = storage_->IsReady(); });
        return ready;
    }

private:
    [[nodiscard]] Storage* GetDrvGpuStorage() const noexcept override { return storage_.Get(); }

    StoragePtr storage_;
};

}  // namespace drv_gpu_lib::detail
