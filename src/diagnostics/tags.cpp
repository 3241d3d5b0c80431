#include "DrvGPU/diagnostics/tags.hpp"

#include <utility>

#include "DrvGPU/detail/system/thread_state.hpp"
#include "src/system/profiler.hpp"

namespace drv_gpu_lib {
namespace {

thread_local ScopedTag* newest_tag = nullptr;

}  // namespace

ScopedTag::ScopedTag(std::string name)
    : name_(std::move(name)),
      outer_(std::exchange(newest_tag, this)),
      range_(detail::BeginRange("tag ", name_.c_str())) {
    detail::this_thread.tag = GetCurrent();
}

ScopedTag::~ScopedTag() {
    detail::EndRange(range_);
    ScopedTag** link = &newest_tag;
    while (*link != nullptr && *link != this) link = &(*link)->outer_;
    if (*link == this) *link = outer_;
    detail::this_thread.tag = GetCurrent();
}

const std::string* ScopedTag::GetCurrent() noexcept {
    return newest_tag == nullptr || newest_tag->name_.empty() ? nullptr : &newest_tag->name_;
}

}  // namespace drv_gpu_lib
