#ifdef DRVGPU_HAS_OPENCL

#include <map>
#include <mutex>

#include "backends/opencl/api.hpp"
#include "backends/providers.hpp"
#include "src/system/shared_library.hpp"
#include "tools/workloads/kernels.hpp"

namespace drv_gpu_lib::tools {
namespace {

using detail::CheckCl;
using detail::ClRef;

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

/// The loader's function of that name.
#define DRVGPU_CL(name) Find<decltype(name)>(#name)

class ClKernels final : public Kernels {
public:
    ClKernels(IBackend& backend, const std::string& source)
        : backend_(backend), loader_(detail::GetRuntimeNames(BackendType::OPENCL)) {
        const std::string text = kClPrelude + source;
        const char* lines = text.c_str();
        auto* const device = static_cast<cl_device_id>(backend.GetNativeDevice());
        cl_int result = CL_SUCCESS;
        program_ = {
            DRVGPU_CL(clCreateProgramWithSource)(
                static_cast<cl_context>(backend.GetNativeContext()), 1, &lines, nullptr, &result),
            {DRVGPU_CL(clReleaseProgram)}};
        CheckCl(result, "clCreateProgramWithSource");
        result = DRVGPU_CL(clBuildProgram)(program_.get(), 1, &device, "", nullptr, nullptr);
        if (result == CL_SUCCESS) return;
        if (result == CL_COMPILER_NOT_AVAILABLE) {
            throw Unsupported(backend.Describe() + " has no kernel compiler");
        }
        std::vector<char> log(64 * kKiB);
        DRVGPU_CL(clGetProgramBuildInfo)
        (program_.get(), device, CL_PROGRAM_BUILD_LOG, log.size() - 1, log.data(), nullptr);
        throw DeviceError(std::string("the kernels do not compile:\n") + log.data(), result);
    }

    void Run(const std::string& name, const Launch& launch,
             const std::vector<KernelArgument>& arguments) override {
        const std::lock_guard lock(mutex_);
        // NVIDIA's driver refuses a cl_mem for an argument that was once an SVM pointer.
        std::string key = name;
        for (const KernelArgument& argument : arguments)
            key += static_cast<char>(argument.GetKind());
        ClRef<cl_kernel>& slot = kernels_[key];
        if (!slot) {
            cl_int result = CL_SUCCESS;
            slot = {DRVGPU_CL(clCreateKernel)(program_.get(), name.c_str(), &result),
                    {DRVGPU_CL(clReleaseKernel)}};
            CheckCl(result, "clCreateKernel");
        }
        cl_kernel kernel = slot.get();
        cl_uint index = 0;
        for (const KernelArgument& argument : arguments) Set(kernel, index++, argument);
        if (!launch.indirect.empty()) {
            CheckCl(
                DRVGPU_CL(clSetKernelExecInfo)(kernel, CL_KERNEL_EXEC_INFO_SVM_PTRS,
                                               launch.indirect.size() * sizeof(void*),
                                               static_cast<const void*>(launch.indirect.data())),
                "clSetKernelExecInfo");
        }
        auto* const queue = static_cast<cl_command_queue>(
            launch.stream != nullptr ? launch.stream : backend_.GetNativeQueue());
        const std::size_t group = launch.group_size;
        const std::size_t threads = (launch.threads + group - 1) / group * group;
        CheckCl(enqueue_(queue, kernel, 1, nullptr, &threads, &group, 0, nullptr, nullptr),
                "clEnqueueNDRangeKernel");
        CheckCl(detail::LoadClApi().Flush(queue), "clFlush");
    }

private:
    template <typename Function>
    [[nodiscard]] Function* Find(const char* symbol) const {
        Function* function = nullptr;
        loader_.Bind(function, symbol);
        return function;
    }

    void Set(cl_kernel kernel, cl_uint index, const KernelArgument& argument) const {
        if (argument.GetKind() != KernelArgument::Kind::Pointer) {
            CheckCl(set_argument_(kernel, index, argument.GetSize(), argument.GetBytes()),
                    "clSetKernelArg");
            return;
        }
        const void* address = nullptr;
        std::memcpy(static_cast<void*>(&address), argument.GetBytes(), sizeof address);
        CheckCl(DRVGPU_CL(clSetKernelArgSVMPointer)(kernel, index, address),
                "clSetKernelArgSVMPointer");
    }

    IBackend& backend_;
    detail::SharedLibrary loader_;
    decltype(&clSetKernelArg) set_argument_ = DRVGPU_CL(clSetKernelArg);
    decltype(&clEnqueueNDRangeKernel) enqueue_ = DRVGPU_CL(clEnqueueNDRangeKernel);
    ClRef<cl_program> program_;
    std::mutex mutex_;
    std::map<std::string, ClRef<cl_kernel>> kernels_;
};

#undef DRVGPU_CL

}  // namespace

std::unique_ptr<Kernels> CompileForOpenCl(IBackend& backend, const std::string& source) {
    return std::make_unique<ClKernels>(backend, source);
}

}  // namespace drv_gpu_lib::tools

#endif
