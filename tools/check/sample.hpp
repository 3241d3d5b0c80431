#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"

namespace drv_gpu_lib::check {

using Bytes = std::vector<std::uint8_t>;

/// Other bytes at each call, so that what an earlier check left in memory cannot pass for them.
[[nodiscard]] Bytes MakeBytes(std::size_t size);

/// Throws unless `actual` starts with `expected`, saying how many bytes of `what` differ and where.
void ExpectBytes(const void* actual, const Bytes& expected, const std::string& what);
/// The same for any memory, which it reads with a blocking copy.
void ExpectContents(const Source& actual, const Bytes& expected, const std::string& what);

/// Memory of random bytes, beside a host copy of what it should hold.
class Sample {
public:
    /// Pageable memory that the library does not know.
    explicit Sample(std::size_t size);
    Sample(MemoryManager& memory, std::size_t size, const AllocationOptions& options = {});

    [[nodiscard]] Destination To(std::size_t offset = 0);
    [[nodiscard]] Source From(std::size_t offset = 0) const;
    [[nodiscard]] IMemoryBuffer& GetBuffer() const { return *buffer_; }
    [[nodiscard]] std::size_t GetSize() const { return expected_.size(); }
    [[nodiscard]] std::string Describe() const;
    [[nodiscard]] Bytes& GetExpected() { return expected_; }

    struct Range {
        std::size_t dst_offset = 0;
        std::size_t src_offset = 0;
        std::size_t bytes = 0;
    };
    /// Notes that a range of `src`, which may be this sample, is copied here.
    void NoteCopy(const Sample& src, const Range& range);
    /// Compares all of it, so that a write beside the intended range is seen too.
    void Verify(const std::string& what) const;

private:
    Bytes expected_;
    Bytes plain_;
    std::shared_ptr<IMemoryBuffer> buffer_;
};

}  // namespace drv_gpu_lib::check
