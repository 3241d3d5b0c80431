#include "DrvGPU/diagnostics/tags.hpp"

#include <utility>

namespace drv_gpu_lib {
namespace {

thread_local const std::string* current_tag = nullptr;

}  // namespace

std::atomic<unsigned> detail::open_tags{0};

ScopedTag::ScopedTag(std::string name) : name_(std::move(name)), outer_(current_tag) {
    current_tag = &name_;
    detail::open_tags.fetch_add(1, std::memory_order_relaxed);
}

ScopedTag::~ScopedTag() {
    detail::open_tags.fetch_sub(1, std::memory_order_relaxed);
    current_tag = outer_;
}

const std::string* ScopedTag::GetCurrent() noexcept {
    return current_tag == nullptr || current_tag->empty() ? nullptr : current_tag;
}

}  // namespace drv_gpu_lib
