#pragma once

#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#include "DrvGPU/memory/i_memory_buffer.hpp"

namespace drv_gpu_lib::test {

/// An application's own buffer class: the specification's pure virtuals, and nothing else. It gives
/// out no pointer, so the library has to go through its copy methods.
class VectorBuffer final : public IMemoryBuffer {
public:
    explicit VectorBuffer(std::size_t size) : bytes_(size) {}

    [[nodiscard]] std::size_t GetSize() const override { return bytes_.size(); }
    [[nodiscard]] MemoryType GetType() const override { return MemoryType::Device; }
    void* GetDevicePointer() override { return nullptr; }
    [[nodiscard]] const void* GetDevicePointer() const override { return nullptr; }

    bool CopyFromHost(const void* data, std::size_t size, std::size_t offset) override {
        if (before_writes_) before_writes_();
        if (!broken_) std::memcpy(&bytes_.at(offset), data, size);
        return !broken_;
    }
    bool CopyToHost(void* data, std::size_t size, std::size_t offset) override {
        if (!broken_) std::memcpy(data, &bytes_.at(offset), size);
        return !broken_;
    }
    bool CopyToDevice(IMemoryBuffer& dst, std::size_t size, std::size_t src_offset,
                      std::size_t dst_offset) override {
        const std::vector<char> part(&bytes_.at(src_offset), &bytes_.at(src_offset) + size);
        return dst.CopyFromHost(part.data(), size, dst_offset);
    }

    bool Map() override { return false; }
    void Unmap() override {}
    void* GetMappedPointer() override { return nullptr; }
    void Wait() override {}
    [[nodiscard]] bool IsReady() const override { return true; }

    void Break() noexcept { broken_ = true; }
    void BeforeWrites(std::function<void()> hook) { before_writes_ = std::move(hook); }

private:
    std::vector<char> bytes_;
    std::function<void()> before_writes_;
    bool broken_ = false;
};

}  // namespace drv_gpu_lib::test
