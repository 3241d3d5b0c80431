#include "backends/hip/compiler.hpp"

#include <memory>

#include "DrvGPU/core/errors.hpp"
#include "src/system/shared_library.hpp"

namespace drv_gpu_lib::detail {

std::string CompileAtRunTime(const RuntimeCompiler& compiler, const char* source,
                             const std::string& architecture) {
    const SharedLibrary library(compiler.library_names);
    const auto call = [&](const std::string& name, auto... arguments) {
        const std::string symbol = compiler.prefix + name;
        int (*function)(decltype(arguments)...) = nullptr;
        library.Bind(function, symbol.c_str());
        if (const int result = function(arguments...); result != 0) {
            throw Unsupported(symbol + " failed with error " + std::to_string(result));
        }
    };
    const char* const* const no_headers = nullptr;
    void* program = nullptr;
    call("CreateProgram", &program, source, "drvgpu", 0, no_headers, no_headers);
    const std::shared_ptr<void> owner(program, [&](void* dying) {
        Succeeds([&] { call("DestroyProgram", &dying); });  // At worst the program leaks.
    });
    const std::string target = "--gpu-architecture=" + architecture;
    const char* const option = target.c_str();
    call("CompileProgram", program, architecture.empty() ? 0 : 1, &option);
    std::size_t size = 0;
    call("Get" + compiler.output + "Size", program, &size);
    std::string code(size, '\0');
    call("Get" + compiler.output, program, code.data());
    return code;
}

}  // namespace drv_gpu_lib::detail
