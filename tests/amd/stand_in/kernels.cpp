// Code objects are never read. A kernel is known by its name, and those with which the runtime
// and the library copy and fill are done on the host.

#include <array>
#include <map>
#include <thread>

#include "backends/kernel/move_kernel.hpp"
#include "tests/amd/stand_in/stand_in.hpp"

namespace drv_gpu_lib::test::hsa {
namespace {

struct Kernel {
    std::array<std::byte, 256> descriptor{};  // the runtime may read it
    std::string name;
};

struct Kernels {
    std::mutex mutex;
    std::map<std::string, Kernel> by_name;
};

// The arguments of the kernels. Copy and fill changed theirs between ROCm 6.0 and 6.3.

struct CopyByOffsets {
    const std::byte* src;
    std::byte* dst;
    std::size_t src_offset;
    std::size_t dst_offset;
    std::size_t count;
    /// The size of an element if the kernel is the aligned one. Else 8 for single bytes, or for
    /// words the bytes of the last.
    std::uint32_t unit;
};

struct CopyToEnd {
    const std::byte* src;
    std::byte* dst;
    std::size_t bytes;
    std::uint64_t unused;
    std::byte* end;
};

struct CopyOfBox {
    const std::byte* src;
    std::byte* dst;
    std::array<std::uint64_t, 2> padding;
    /// Each is a row pitch, a slice pitch and an offset, in elements.
    std::array<std::size_t, 4> src_layout;
    std::array<std::size_t, 4> dst_layout;
    /// The last is the size of an element, if the kernel is the aligned one.
    std::array<std::size_t, 4> extent;
};

struct FillByOffset {
    /// One is not null, for elements of 1, 2, 4 or 8 bytes.
    std::array<std::byte*, 4> by_element;
    const std::byte* pattern;
    std::uint32_t pattern_elements;
    std::size_t offset;
    std::size_t count;
};

struct FillToEnd {
    std::byte* start;
    const std::byte* pattern;
    std::uint32_t pattern_elements;
    std::uint32_t element;
    std::byte* end;
};

/// Of the library's own kernel.
struct MoveByShape {
    const std::byte* dst;
    const std::byte* src;
    const std::byte* table;
    detail::MoveShape shape;
};

/// Of the two kernels with which an IPC event is recorded and waited for.
struct StreamOperation {
    std::uint32_t* word;
    std::uint64_t* unused;
    std::uint64_t value;
};

void RunStreamOperation(const StreamOperation& operation, bool write) {
    auto* const word = static_cast<std::uint32_t*>(OnHost(operation.word));
    const auto value = static_cast<std::uint32_t>(operation.value);
    if (write) __atomic_store_n(word, value, __ATOMIC_RELEASE);
    while (!write && __atomic_load_n(word, __ATOMIC_ACQUIRE) != value) std::this_thread::yield();
}

void Repeat(std::byte* start, std::size_t bytes, const std::byte* pattern, std::size_t period) {
    if (bytes == 0) return;
    start = OnHost(start);
    Move(start, pattern, period);
    for (std::size_t done = period; done < bytes; done *= 2) {
        std::memcpy(start + done, start, std::min(done, bytes - done));
    }
}

void Fill(const void* arguments) {
    if (const auto fill = Read<FillToEnd>(arguments); fill.start && fill.pattern) {
        Repeat(fill.start, static_cast<std::size_t>(fill.end - fill.start), fill.pattern,
               std::size_t{fill.pattern_elements} * fill.element);
        return;
    }
    const auto fill = Read<FillByOffset>(arguments);
    std::size_t element = 1;
    for (std::byte* const base : fill.by_element) {
        const std::size_t period = fill.pattern_elements * element;
        if (base) Repeat(base + (fill.offset * element), fill.count * period, fill.pattern, period);
        element *= 2;
    }
}

void Copy(const void* arguments) {
    // Where the newer kernel has an address, the older one has a count, which is far smaller.
    if (const auto copy = Read<CopyToEnd>(arguments); copy.end >= OnHost(copy.dst)) {
        Move(copy.dst, copy.src, copy.bytes);
        return;
    }
    const auto copy = Read<CopyByOffsets>(arguments);
    Move(copy.dst + copy.dst_offset, copy.src + copy.src_offset,
         copy.unit == 8 ? copy.count : (4 * (copy.count - 1)) + copy.unit);
}

void CopyAligned(const CopyByOffsets& copy) {
    Move(copy.dst + (copy.dst_offset * copy.unit), copy.src + (copy.src_offset * copy.unit),
         copy.count * copy.unit);
}

void CopyRect(const CopyOfBox& copy, bool aligned) {
    const std::size_t unit = aligned ? copy.extent[3] : 1;
    const auto locate = [&](const std::byte* base, const std::array<std::size_t, 4>& layout) {
        return Box{const_cast<std::byte*>(base) + (layout[2] * unit), layout[0] * unit,
                   layout[1] * unit};
    };
    CopyBox(locate(copy.dst, copy.dst_layout), locate(copy.src, copy.src_layout),
            copy.extent[0] * unit, copy.extent[1], copy.extent[2]);
}

}  // namespace

void RunKernel(const hsa_kernel_dispatch_packet_t& packet) {
    const std::string& name = FromHandle<Kernel>(packet.kernel_object)->name;
    const void* const arguments = packet.kernarg_address;
    const auto is = [&](const char* own) {
        return name == std::string("__amd_rocclr_") + own + ".kd";
    };
    if (is("fillBufferAligned")) {
        Fill(arguments);
    } else if (is("copyBuffer")) {
        Copy(arguments);
    } else if (is("copyBufferAligned")) {
        CopyAligned(Read<CopyByOffsets>(arguments));
    } else if (is("copyBufferRect") || is("copyBufferRectAligned")) {
        CopyRect(Read<CopyOfBox>(arguments), is("copyBufferRectAligned"));
    } else if (is("streamOpsWrite") || is("streamOpsWait")) {
        RunStreamOperation(Read<StreamOperation>(arguments), is("streamOpsWrite"));
    } else if (name == std::string(detail::kMoveKernelName) + ".kd") {
        const auto move = Read<MoveByShape>(arguments);
        detail::ForEachMove(move.dst, move.src, OnHost(move.table), move.shape, Move);
    } else if (!RunTestKernel(name, arguments)) {
        Fail("cannot run the kernel " + name);
    }
}

extern "C" {

hsa_status_t hsa_code_object_reader_create_from_memory(
    const void* /*code_object*/, std::size_t /*size*/,
    hsa_code_object_reader_t* code_object_reader) {
    return Put(code_object_reader, hsa_code_object_reader_t{1});
}
hsa_status_t hsa_code_object_reader_destroy(hsa_code_object_reader_t /*code_object_reader*/) {
    return HSA_STATUS_SUCCESS;
}
hsa_status_t hsa_executable_create_alt(
    hsa_profile_t /*profile*/, hsa_default_float_rounding_mode_t /*default_float_rounding_mode*/,
    const char* /*options*/, hsa_executable_t* executable) {
    return Put(executable, hsa_executable_t{1});
}
hsa_status_t hsa_executable_load_agent_code_object(
    hsa_executable_t /*executable*/, hsa_agent_t /*agent*/,
    hsa_code_object_reader_t /*code_object_reader*/, const char* /*options*/,
    hsa_loaded_code_object_t* /*loaded_code_object*/) {
    return HSA_STATUS_SUCCESS;
}
hsa_status_t hsa_executable_freeze(hsa_executable_t /*executable*/, const char* /*options*/) {
    return HSA_STATUS_SUCCESS;
}
hsa_status_t hsa_executable_destroy(hsa_executable_t /*executable*/) {
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_executable_get_symbol_by_name(hsa_executable_t /*executable*/,
                                               const char* symbol_name,
                                               const hsa_agent_t* /*agent*/,
                                               hsa_executable_symbol_t* symbol) {
    Kernels& kernels = Immortal<Kernels>();
    const std::lock_guard lock(kernels.mutex);
    const auto entry = kernels.by_name.try_emplace(symbol_name, Kernel{{}, symbol_name}).first;
    symbol->handle = ToHandle(&entry->second);
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_executable_symbol_get_info(hsa_executable_symbol_t executable_symbol,
                                            hsa_executable_symbol_info_t attribute, void* value) {
    if (attribute == HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT)
        return Put(value, executable_symbol.handle);
    if (attribute == HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_DYNAMIC_CALLSTACK) return Put(value, false);
    return HSA_STATUS_ERROR_INVALID_ARGUMENT;
}

}  // extern "C"

}  // namespace drv_gpu_lib::test::hsa
