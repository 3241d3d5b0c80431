#include "DrvGPU/diagnostics/tags.hpp"

#include <utility>

namespace drv_gpu_lib {
namespace {

thread_local ScopedTag* current_tag = nullptr;

}  // namespace

std::atomic<unsigned> detail::open_tags{0};

ScopedTag::ScopedTag(std::string name) : name_(std::move(name)), outer_(current_tag) {
    current_tag = this;
    detail::open_tags.fetch_add(1, std::memory_order_relaxed);
}

ScopedTag::~ScopedTag() {
    detail::open_tags.fetch_sub(1, std::memory_order_relaxed);
    ScopedTag** link = &current_tag;
    while (*link != nullptr && *link != this) link = &(*link)->outer_;
    if (*link == this) *link = outer_;
}

const std::string* ScopedTag::GetCurrent() noexcept {
    return current_tag == nullptr || current_tag->name_.empty() ? nullptr : &current_tag->name_;
}

}  // namespace drv_gpu_lib
