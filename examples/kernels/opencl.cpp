#ifdef DRVGPU_HAS_OPENCL

#include <map>
#include <mutex>

#include "kernels.hpp"
#include "opencl_loader.hpp"

namespace drv_gpu_lib::tools {
namespace {

template <typename Handle>
using ClOwner = std::unique_ptr<std::remove_pointer_t<Handle>, cl_int (*)(Handle)>;

constexpr const char* kClPrelude = R"(
#define KERNEL __kernel
#define FUNCTION
#define GLOBAL __global
#define LOCAL __local
#define LOCAL_ID get_local_id(0)
#define GROUP_ID get_group_id(0)
#define GROUP_SIZE get_local_size(0)
#define GLOBAL_ID get_global_id(0)
#define GLOBAL_SIZE get_global_size(0)
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)
typedef uchar u8;
typedef uint u32;
typedef ulong u64;
)";

class ClKernels final : public Kernels {
public:
    ClKernels(IBackend& backend, const std::string& source)
        : backend_(backend), program_(nullptr, DRVGPU_CL(clReleaseProgram)) {
        const std::string text = kClPrelude + source;
        const char* lines = text.c_str();
        auto* const device = static_cast<cl_device_id>(backend.GetNativeDevice());
        cl_int result = CL_SUCCESS;
        program_.reset(DRVGPU_CL(clCreateProgramWithSource)(
            static_cast<cl_context>(backend.GetNativeContext()), 1, &lines, nullptr, &result));
        CheckClResult(result, "clCreateProgramWithSource");
        result = DRVGPU_CL(clBuildProgram)(program_.get(), 1, &device, "", nullptr, nullptr);
        if (result == CL_SUCCESS) return;
        if (result == CL_COMPILER_NOT_AVAILABLE) {
            throw Unsupported(backend.Describe() + " has no kernel compiler");
        }
        std::vector<char> log(64 * kKiB);
        const auto get_info = DRVGPU_CL(clGetProgramBuildInfo);
        // If the log cannot be had it stays empty, and the failure of the build is still thrown.
        get_info(program_.get(), device, CL_PROGRAM_BUILD_LOG, log.size() - 1, log.data(), nullptr);
        throw DeviceError(std::string("the kernels do not compile:\n") + log.data(), result);
    }

    void Run(const std::string& name, const Launch& launch,
             const std::vector<KernelArgument>& arguments) override {
        std::vector<KernelArgument> resolved;
        resolved.reserve(arguments.size());
        for (const KernelArgument& argument : arguments) resolved.push_back(Resolve(argument));
        const std::lock_guard lock(mutex_);
        cl_kernel kernel = GetKernel(name, resolved);
        cl_uint index = 0;
        for (const KernelArgument& argument : resolved) Set(kernel, index++, argument);
        if (!launch.indirect.empty()) {
            CheckClResult(
                DRVGPU_CL(clSetKernelExecInfo)(kernel, CL_KERNEL_EXEC_INFO_SVM_PTRS,
                                               launch.indirect.size() * sizeof(void*),
                                               static_cast<const void*>(launch.indirect.data())),
                "clSetKernelExecInfo");
        }
        auto* const queue = static_cast<cl_command_queue>(
            launch.stream != nullptr ? launch.stream : backend_.GetNativeQueue());
        const std::size_t group = launch.group_size;
        const std::size_t threads = (launch.threads + group - 1) / group * group;
        CheckClResult(DRVGPU_CL(clEnqueueNDRangeKernel)(queue, kernel, 1, nullptr, &threads, &group,
                                                        0, nullptr, nullptr),
                      "clEnqueueNDRangeKernel");
        CheckClResult(DRVGPU_CL(clFlush)(queue), "clFlush");
    }

private:
    /// Turns a Shared buffer into its cl_mem, or into its address if it has none. GetCLMem would
    /// wait for the block's earlier owners. GetCLMemFor only takes the buffer for the default
    /// queue, and for any queue if none was named for the buffer.
    static KernelArgument Resolve(const KernelArgument& argument) {
        IMemoryBuffer* const buffer = argument.GetSharedBuffer();
        if (buffer == nullptr) return argument;
        cl_mem handle = buffer->GetCLMemFor(StreamRef());
        return handle != nullptr ? KernelArgument::Memory(handle)
                                 : KernelArgument::Pointer(buffer->Data());
    }

    /// NVIDIA's driver refuses a cl_mem for an argument that was once an SVM pointer, so there is a
    /// kernel object for each list of kinds.
    cl_kernel GetKernel(const std::string& name, const std::vector<KernelArgument>& arguments) {
        std::string key = name;
        for (const KernelArgument& argument : arguments)
            key += static_cast<char>(argument.GetKind());
        if (const auto known = kernels_.find(key); known != kernels_.end())
            return known->second.get();
        cl_int result = CL_SUCCESS;
        ClOwner<cl_kernel> kernel(DRVGPU_CL(clCreateKernel)(program_.get(), name.c_str(), &result),
                                  DRVGPU_CL(clReleaseKernel));
        CheckClResult(result, "clCreateKernel");
        return kernels_.emplace(key, std::move(kernel)).first->second.get();
    }

    static void Set(cl_kernel kernel, cl_uint index, const KernelArgument& argument) {
        if (argument.GetKind() != KernelArgument::Kind::Pointer) {
            CheckClResult(
                DRVGPU_CL(clSetKernelArg)(kernel, index, argument.GetSize(), argument.GetBytes()),
                "clSetKernelArg");
            return;
        }
        const void* address = nullptr;
        std::memcpy(static_cast<void*>(&address), argument.GetBytes(), sizeof address);
        CheckClResult(DRVGPU_CL(clSetKernelArgSVMPointer)(kernel, index, address),
                      "clSetKernelArgSVMPointer");
    }

    IBackend& backend_;
    ClOwner<cl_program> program_;
    std::mutex mutex_;
    std::map<std::string, ClOwner<cl_kernel>> kernels_;
};

}  // namespace

std::unique_ptr<Kernels> CompileForOpenCl(IBackend& backend, const std::string& source) {
    return std::make_unique<ClKernels>(backend, source);
}

}  // namespace drv_gpu_lib::tools

#endif
