#ifdef DRVGPU_HAS_OPENCL

#include "tests/support/strict_opencl.hpp"

#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "tests/support/faults.hpp"

namespace drv_gpu_lib::test::strict_cl {
namespace {

using detail::ClApi;

const ClApi& Real() {
    return detail::LoadClApi();
}

struct SvmBlock {
    std::size_t size = 0;
    bool coarse = false;
    /// The flags of each mapping, by its start.
    std::multimap<const void*, cl_map_flags> maps;
};

struct Books {
    std::recursive_mutex mutex;
    std::vector<std::string> violations;
    std::map<const void*, int> buffers;
    std::map<const void*, int> others;
    std::set<const void*> mapped;
    std::map<const std::byte*, SvmBlock> svm;
    std::map<cl_event, cl_command_queue> unflushed;

    void Require(bool holds, const char* rule) {
        if (!holds) violations.emplace_back(rule);
    }
    SvmBlock* FindSvm(const void* pointer) {
        const auto* const address = static_cast<const std::byte*>(pointer);
        const auto after = svm.upper_bound(address);
        if (after == svm.begin()) return nullptr;
        auto& [begin, block] = *std::prev(after);
        return address < begin + block.size ? &block : nullptr;
    }
};

/// Holds the books' lock for one expression.
class OpenBooks {
public:
    Books* operator->() const { return books_; }

private:
    static Books* Find() {
        static auto* const books = new Books;
        return books;
    }
    Books* books_ = Find();
    std::unique_lock<std::recursive_mutex> lock_{books_->mutex};
};

template <typename Handle>
std::map<const void*, int>& GetCounts(const OpenBooks& books) {
    return std::is_same_v<Handle, cl_mem> ? books->buffers : books->others;
}

template <typename Handle>
Handle Acquired(Handle handle) {
    if (handle != nullptr) ++GetCounts<Handle>(OpenBooks())[handle];
    return handle;
}

template <auto kCall, typename Handle>
cl_int Retain(Handle handle) {
    return (Real().*kCall)(Acquired(handle));
}

template <auto kCall, typename Handle>
cl_int Release(Handle handle) {
    {
        const OpenBooks books;
        auto& counts = GetCounts<Handle>(books);
        // An adapter that takes ownership gives up the caller's reference while it has its own.
        books->Require(counts.count(handle) != 0 || std::is_same_v<Handle, cl_mem>,
                       "release without a reference");
        if (--counts[handle] <= 0) {
            counts.erase(handle);
            books->Require(books->mapped.erase(handle) == 0, "release of a mapped buffer");
            if constexpr (std::is_same_v<Handle, cl_event>) books->unflushed.erase(handle);
        }
    }
    return (Real().*kCall)(handle);
}

template <auto kCall, typename Result, typename... Arguments>
Result Create(Arguments... arguments) {
    return Acquired((Real().*kCall)(arguments...));
}

void RequireUnmapped(cl_mem buffer) {
    cl_mem parent = nullptr;
    Real().GetMemObjectInfo(buffer, CL_MEM_ASSOCIATED_MEMOBJECT, sizeof(cl_mem),
                            static_cast<void*>(&parent), nullptr);
    const OpenBooks books;
    books->Require(books->mapped.count(buffer) + books->mapped.count(parent) == 0,
                   "command on a mapped buffer");
}

void RequireSvmSide(const void* pointer, bool host) {
    const OpenBooks books;
    const SvmBlock* const block = books->FindSvm(pointer);
    if (block == nullptr || !block->coarse) return;
    books->Require(block->maps.empty() != host, host ? "unmapped coarse-grain SVM as host memory"
                                                     : "command on mapped coarse-grain SVM");
}

void Flushed(cl_command_queue queue) {
    const OpenBooks books;
    for (auto entry = books->unflushed.begin(); entry != books->unflushed.end();) {
        entry = entry->second == queue ? books->unflushed.erase(entry) : std::next(entry);
    }
}

/// Any enqueue: its buffers must be unmapped, its pointers on the right side, and its event
/// counted.
template <auto kCall, bool kHostPointers, typename... Arguments>
cl_int Command(cl_command_queue queue, Arguments... arguments) {
    const auto inspect = [](auto argument) {
        using Type = decltype(argument);
        if constexpr (std::is_same_v<Type, cl_mem>) RequireUnmapped(argument);
        if constexpr (std::is_same_v<Type, void*> || std::is_same_v<Type, const void*>) {
            RequireSvmSide(argument, kHostPointers);
        }
    };
    (inspect(arguments), ...);
    const cl_int result = (Real().*kCall)(queue, arguments...);
    const cl_event* const event = std::get<sizeof...(Arguments) - 1>(std::tuple(arguments...));
    if (result == CL_SUCCESS && event != nullptr) OpenBooks()->unflushed[Acquired(*event)] = queue;
    return result;
}

template <SvmLevel kLevel>
cl_int GetDeviceInfo(cl_device_id device, cl_device_info what, std::size_t size, void* value,
                     std::size_t* written) {
    if (what == CL_DEVICE_SVM_CAPABILITIES && kLevel == SvmLevel::Absent) return CL_INVALID_VALUE;
    const cl_int result = Real().GetDeviceInfo(device, what, size, value, written);
    if (what == CL_DEVICE_SVM_CAPABILITIES && result == CL_SUCCESS) {
        *static_cast<cl_device_svm_capabilities*>(value) &= CL_DEVICE_SVM_COARSE_GRAIN_BUFFER;
    }
    return result;
}

void WatchReferences(ClApi& api) {
    api.CreateContext = Create<&ClApi::CreateContext>;
    api.CreateCommandQueue = Create<&ClApi::CreateCommandQueue>;
    api.CreateBuffer = Create<&ClApi::CreateBuffer>;
    api.CreateSubBuffer = Create<&ClApi::CreateSubBuffer>;
    api.RetainContext = Retain<&ClApi::RetainContext>;
    api.RetainCommandQueue = Retain<&ClApi::RetainCommandQueue>;
    api.RetainMemObject = Retain<&ClApi::RetainMemObject>;
    api.ReleaseContext = Release<&ClApi::ReleaseContext>;
    api.ReleaseCommandQueue = Release<&ClApi::ReleaseCommandQueue>;
    api.ReleaseMemObject = Release<&ClApi::ReleaseMemObject>;
    api.ReleaseEvent = Release<&ClApi::ReleaseEvent>;
}

void WatchCommands(ClApi& api) {
    api.EnqueueReadBuffer = Command<&ClApi::EnqueueReadBuffer, true>;
    api.EnqueueWriteBuffer = Command<&ClApi::EnqueueWriteBuffer, true>;
    api.EnqueueCopyBuffer = Command<&ClApi::EnqueueCopyBuffer, true>;
    api.EnqueueReadBufferRect = Command<&ClApi::EnqueueReadBufferRect, true>;
    api.EnqueueWriteBufferRect = Command<&ClApi::EnqueueWriteBufferRect, true>;
    api.EnqueueCopyBufferRect = Command<&ClApi::EnqueueCopyBufferRect, true>;
    api.EnqueueFillBuffer = Command<&ClApi::EnqueueFillBuffer, true>;
    api.EnqueueCopyImageToBuffer = Command<&ClApi::EnqueueCopyImageToBuffer, true>;
    api.EnqueueCopyBufferToImage = Command<&ClApi::EnqueueCopyBufferToImage, true>;
    api.EnqueueSVMMemcpy = Command<&ClApi::EnqueueSVMMemcpy, false>;
    api.EnqueueSVMMemFill = Command<&ClApi::EnqueueSVMMemFill, false>;
    api.SetKernelArg = [](cl_kernel kernel, cl_uint index, std::size_t size, const void* value) {
        if (size == sizeof(cl_mem)) RequireUnmapped(*static_cast<const cl_mem*>(value));
        return Real().SetKernelArg(kernel, index, size, value);
    };
    api.EnqueueMarkerWithWaitList = Command<&ClApi::EnqueueMarkerWithWaitList, false>;
    api.EnqueueBarrierWithWaitList = [](cl_command_queue queue, cl_uint count, const cl_event* list,
                                        cl_event* event) {
        const OpenBooks books;
        books->Require(count == 0 || books->unflushed.count(*list) == 0,
                       "wait for an unflushed queue");
        return Command<&ClApi::EnqueueBarrierWithWaitList, false>(queue, count, list, event);
    };
    api.Flush = [](cl_command_queue queue) {
        Flushed(queue);
        return Real().Flush(queue);
    };
    api.Finish = [](cl_command_queue queue) {
        Flushed(queue);
        return Real().Finish(queue);
    };
    api.GetEventInfo = [](cl_event event, cl_event_info what, std::size_t size, void* value,
                          std::size_t* written) {
        const OpenBooks books;
        books->Require(books->unflushed.count(event) == 0, "poll of an unflushed event");
        return Real().GetEventInfo(event, what, size, value, written);
    };
}

void WatchMappings(ClApi& api) {
    api.EnqueueMapBuffer = [](cl_command_queue queue, cl_mem buffer, cl_bool blocking,
                              cl_map_flags flags, std::size_t offset, std::size_t size,
                              cl_uint count, const cl_event* list, cl_event* event,
                              cl_int* result) {
        RequireUnmapped(buffer);
        OpenBooks()->mapped.insert(buffer);
        void* const address = Real().EnqueueMapBuffer(queue, buffer, blocking, flags, offset, size,
                                                      count, list, event, result);
        if (address != nullptr && event != nullptr)
            OpenBooks()->unflushed[Acquired(*event)] = queue;
        return address;
    };
    api.EnqueueUnmapMemObject = [](cl_command_queue queue, cl_mem buffer, void* address,
                                   cl_uint count, const cl_event* list, cl_event* event) {
        OpenBooks()->Require(OpenBooks()->mapped.erase(buffer) == 1,
                             "unmap of a buffer that is not mapped");
        return Command<&ClApi::EnqueueUnmapMemObject, true>(queue, buffer, address, count, list,
                                                            event);
    };
    api.SVMAlloc = [](cl_context context, cl_svm_mem_flags flags, std::size_t size,
                      cl_uint alignment) {
        void* const pointer = Real().SVMAlloc(context, flags, size, alignment);
        if (pointer == nullptr) return pointer;
        OpenBooks()->svm[static_cast<std::byte*>(pointer)] = {
            size, (flags & CL_MEM_SVM_FINE_GRAIN_BUFFER) == 0, {}};
        return pointer;
    };
    api.SVMFree = [](cl_context context, void* pointer) {
        {
            const OpenBooks books;
            const SvmBlock* const block = books->FindSvm(pointer);
            books->Require(block == nullptr || block->maps.empty(), "free of mapped SVM");
            books->svm.erase(static_cast<std::byte*>(pointer));
        }
        Real().SVMFree(context, pointer);
    };
    api.EnqueueSVMMap = [](cl_command_queue queue, cl_bool blocking, cl_map_flags flags,
                           void* pointer, std::size_t size, cl_uint count, const cl_event* list,
                           cl_event* event) {
        {
            const OpenBooks books;
            if (SvmBlock* const block = books->FindSvm(pointer)) {
                books->Require(!block->coarse || block->maps.empty(),
                               "second map of coarse-grain SVM");
                block->maps.emplace(pointer, flags);
            }
        }
        return Real().EnqueueSVMMap(queue, blocking, flags, pointer, size, count, list, event);
    };
    api.EnqueueSVMUnmap = [](cl_command_queue queue, void* pointer, cl_uint count,
                             const cl_event* list, cl_event* event) {
        {
            const OpenBooks books;
            if (SvmBlock* const block = books->FindSvm(pointer)) {
                const auto map = block->maps.find(pointer);
                books->Require(map != block->maps.end(), "unmap of SVM that is not mapped");
                if (map != block->maps.end()) block->maps.erase(map);
            }
        }
        return Command<&ClApi::EnqueueSVMUnmap, false>(queue, pointer, count, list, event);
    };
}

ClApi MakeApi() {
    ClApi api = Real();
    WatchReferences(api);
    WatchCommands(api);
    WatchMappings(api);
#define DRVGPU_SABOTAGE(name) Saboteur<&ClApi::name>::Install(api, "cl" #name);
    DRVGPU_OPENCL_CALLS(DRVGPU_SABOTAGE)
    DRVGPU_LATER_OPENCL_CALLS(DRVGPU_SABOTAGE)
#undef DRVGPU_SABOTAGE
    return api;
}

}  // namespace

ClApi GetApi(SvmLevel level) {
    static const ClApi strict = MakeApi();
    ClApi api = strict;
    if (level == SvmLevel::Coarse) api.GetDeviceInfo = GetDeviceInfo<SvmLevel::Coarse>;
    if (level == SvmLevel::Absent) api.GetDeviceInfo = GetDeviceInfo<SvmLevel::Absent>;
    return api;
}

void NoteKernelArgument(const void* memory) {
    OpenBooks()->Require(OpenBooks()->mapped.count(memory) == 0, "kernel on a mapped buffer");
    RequireSvmSide(memory, /*host=*/false);
}

std::vector<std::string> TakeViolations() {
    return std::exchange(OpenBooks()->violations, {});
}

std::size_t CountBuffers() {
    const OpenBooks books;
    return books->buffers.size() + books->svm.size();
}

std::size_t CountHandles() {
    return CountBuffers() + OpenBooks()->others.size();
}

}  // namespace drv_gpu_lib::test::strict_cl

#endif
