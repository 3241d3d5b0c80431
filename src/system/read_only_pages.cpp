#include "src/system/read_only_pages.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <limits>
#include <locale>
#include <memory>
#include <string>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/sizes.hpp"
#include "DrvGPU/detail/system/process.hpp"

namespace drv_gpu_lib::detail {

ReadOnlyPages::ReadOnlyPages(const void* address, std::size_t bytes) {
    static std::mutex protections;
    RequireRunningProcess();
    turn_ = std::unique_lock(protections);
    const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
    const std::uintptr_t first = reinterpret_cast<std::uintptr_t>(address) / page * page;
    const std::uintptr_t last = AlignUp(reinterpret_cast<std::uintptr_t>(address) + bytes, page);
    missing_ = last - first;
    std::ifstream maps("/proc/self/maps");
    maps.imbue(std::locale::classic());
    std::uintptr_t begin = 0;
    std::uintptr_t end = 0;
    char dash = 0;
    std::string access;  // such as "r-xp"
    while (maps >> std::hex >> begin >> dash >> end >> access && begin < last) {
        maps.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
        if (end <= first || access.compare(0, 2, "r-") != 0) continue;
        begin = std::max(begin, first);
        parts_.push_back({reinterpret_cast<void*>(begin), std::min(end, last) - begin,
                          PROT_READ | (access.at(2) == 'x' ? PROT_EXEC : 0)});
        missing_ -= parts_.back().bytes;
        has_shared_ = has_shared_ || access.at(3) == 's';
    }
    if (parts_.empty() || has_shared_) turn_.unlock();
}

void ReadOnlyPages::WhileWritable(const std::function<void()>& work) const {
    const auto protect = [](const std::vector<Part>* parts) {
        for (const Part& part : *parts) mprotect(part.begin, part.bytes, part.protection);
    };
    const std::unique_ptr<const std::vector<Part>, decltype(protect)> restore(&parts_, protect);
    for (const Part& part : parts_) {
        if (mprotect(part.begin, part.bytes, part.protection | PROT_WRITE) == 0) continue;
        throw Unsupported("the system does not let this process have its own copy of the " +
                          FormatBytes(part.bytes) + " at " + FormatAddress(part.begin));
    }
    work();
}

}  // namespace drv_gpu_lib::detail
