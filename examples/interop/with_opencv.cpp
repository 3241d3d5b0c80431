// Works in OpenCV's own OpenCL context, on the memory of a cv::UMat.

#include <opencv2/core.hpp>
#include <opencv2/core/ocl.hpp>

#include "../example.hpp"
#include "DrvGPU/drv_gpu.hpp"
#include "DrvGPU/interop/opencl.hpp"
#include "references.hpp"

int main() {
    return example::Run([] {
        using namespace drv_gpu_lib;
        if (!cv::ocl::useOpenCL()) throw Unsupported("OpenCV has no OpenCL device");
        const cv::UMat image(8, 16, CV_8UC1, cv::Scalar(7));

        const DrvGPU gpu = DrvGPU::CreateFromExternalOpenCL(
            0, static_cast<cl_context>(cv::ocl::Context::getDefault().ptr()),
            static_cast<cl_device_id>(cv::ocl::Device::getDefault().ptr()),
            static_cast<cl_command_queue>(cv::ocl::Queue::getDefault().ptr()));
        auto* const handle = static_cast<cl_mem>(image.handle(cv::ACCESS_RW));
        {
            ExternalCLBufferAdapter adapter(&gpu.GetBackend(), handle, image.total());
            const BufferView<std::uint8_t> pixels(adapter);
            example::Check(pixels.ToVector().back() == 7, "we read what OpenCV wrote");
            pixels.View(0, 16).Fill(9);
        }

        example::Check(cv::sum(image.getMat(cv::ACCESS_READ))[0] == (16 * 9) + (7 * 16 * 7),
                       "OpenCV reads what we wrote");
        example::Check(example::EndsWithOneReference(handle), "the owner has the only reference");
    });
}
