#include "tools/check/sample.hpp"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <sstream>
#include <stdexcept>

namespace drv_gpu_lib::check {

Bytes MakeBytes(std::size_t size) {
    static std::mt19937_64 random;
    Bytes bytes(size + sizeof(std::uint64_t));
    for (std::size_t at = 0; at < size; at += sizeof(std::uint64_t)) {
        const std::uint64_t word = random();
        std::memcpy(&bytes[at], &word, sizeof word);
    }
    bytes.resize(size);
    return bytes;
}

void ExpectBytes(const void* actual, const Bytes& expected, const std::string& what) {
    const auto* const bytes = static_cast<const std::uint8_t*>(actual);
    // Read once, since a faulty driver may still be writing.
    const Bytes seen(bytes, bytes + expected.size());
    if (seen == expected) return;
    const auto [found, wanted] = std::mismatch(seen.begin(), seen.end(), expected.begin());
    const std::size_t wrong = std::transform_reduce(found, seen.end(), wanted, std::size_t{0},
                                                    std::plus<>(), std::not_equal_to<>());
    std::ostringstream text;
    text << what << ": " << wrong << " of " << seen.size() << " bytes wrong, the first at offset "
         << found - seen.begin() << std::hex << " (0x" << +*found << " for 0x" << +*wanted << ')';
    throw std::runtime_error(text.str());
}

void ExpectContents(const Source& actual, const Bytes& expected, const std::string& what) {
    Bytes seen(expected.size());
    Copy(seen.data(), actual, seen.size());
    ExpectBytes(seen.data(), expected, what);
}

Sample::Sample(std::size_t size) : expected_(MakeBytes(size)), plain_(expected_) {}

Sample::Sample(MemoryManager& memory, std::size_t size, const AllocationOptions& options)
    : expected_(MakeBytes(size)), buffer_(memory.AllocateBuffer(size, options)) {
    Copy(*buffer_, expected_.data(), size);
}

Destination Sample::To(std::size_t offset) {
    return buffer_ ? Destination(*buffer_, offset) : Destination(&plain_.at(offset));
}

Source Sample::From(std::size_t offset) const {
    return buffer_ ? Source(*buffer_, offset) : Source(&plain_.at(offset));
}

std::string Sample::Describe() const {
    return buffer_ ? ToString(buffer_->GetType()) : "pageable";
}

void Sample::NoteCopy(const Sample& src, const Range& range) {
    std::memmove(&expected_.at(range.dst_offset), &src.expected_.at(range.src_offset), range.bytes);
}

void Sample::Verify(const std::string& what) const {
    if (buffer_) {
        ExpectContents(*buffer_, expected_, what);
    } else {
        ExpectBytes(plain_.data(), expected_, what);
    }
}

}  // namespace drv_gpu_lib::check
