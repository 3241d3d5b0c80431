// Reads and writes a vector that Boost.Compute owns, in its own context and on its own queue.

#include <boost/compute/algorithm/iota.hpp>
#include <boost/compute/container/vector.hpp>
#include <vector>

#include "../example.hpp"
#include "DrvGPU/drv_gpu.hpp"
#include "DrvGPU/interop/opencl.hpp"
#include "references.hpp"

int main() {
    return example::Run([] {
        using namespace drv_gpu_lib;
        DrvGPU gpu(BackendType::OPENCL);
        gpu.Initialize();
        const boost::compute::device device(GetCLDevice(gpu.GetBackend()));
        const boost::compute::context context(device);
        boost::compute::command_queue queue(context, device);
        boost::compute::vector<int> numbers(100, context);
        boost::compute::iota(numbers.begin(), numbers.end(), 10, queue);
        {
            ExternalCLBufferAdapter adapter(&gpu.GetBackend(), numbers.get_buffer().get(),
                                            numbers.size() * sizeof(int), false, queue.get());
            const BufferView<int> view(adapter);
            example::Check(view.ToVector().back() == 109, "we read what Boost.Compute wrote");
            view.View(0, 50).Fill(-1);
        }

        std::vector<int> back(100);
        queue.enqueue_read_buffer(numbers.get_buffer(), 0, sizeof(int) * back.size(), back.data());
        example::Check(back[49] == -1 && back[50] == 60, "Boost.Compute reads what we wrote");
        example::Check(example::EndsWithOneReference(numbers.get_buffer().get()),
                       "the owner has the only reference");
    });
}
