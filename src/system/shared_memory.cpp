#include "src/system/shared_memory.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/detail/system/process.hpp"
#include "src/system/system.hpp"

namespace drv_gpu_lib::detail {
namespace {

[[noreturn]] void ThrowNoRoomToShare(std::size_t bytes) {
    throw OutOfMemory("the host has no room for " + FormatBytes(bytes) + " of shared pages");
}

/// With no descriptor, the pages are new.
std::shared_ptr<void> MapShared(int descriptor, std::size_t bytes) {
    void* const address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                               MAP_SHARED | (descriptor < 0 ? MAP_ANONYMOUS : 0), descriptor, 0);
    if (address == MAP_FAILED && (errno == EACCES || errno == EPERM)) {
        throw InvalidArgument("the shared memory cannot be written");
    }
    if (address == MAP_FAILED) ThrowNoRoomToShare(bytes);
    return {address, [bytes](void* dying) {
                if (!IsForkedChild()) munmap(dying, bytes);
            }};
}

struct flock DescribeByte(std::size_t offset) noexcept {
    struct flock byte{};
    byte.l_type = F_WRLCK;
    byte.l_start = static_cast<off_t>(offset);
    byte.l_len = 1;
    return byte;
}

}  // namespace

Descriptor Descriptor::Duplicate(int number) {
    Descriptor copy(fcntl(number, F_DUPFD_CLOEXEC, 0));
    if (copy.Get() >= 0) return copy;
    if (errno == EBADF) throw InvalidArgument("the shared memory came without an open descriptor");
    throw std::system_error(errno, std::generic_category(), "duplicating a descriptor");
}

Descriptor::~Descriptor() {
    if (number_ >= 0) close(number_);
}

Descriptor CreateMemoryFile(std::size_t bytes) {
    // The kernel would promise any amount, and kill the process when it is used.
    if (bytes > GetHostMemory()) ThrowNoRoomToShare(bytes);
    // Beyond this limit the kernel answers with a signal.
    if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) {
        throw OutOfMemory("shared pages are a file, and `ulimit -f` allows only " +
                          FormatBytes(limit.rlim_cur));
    }
    Descriptor file(memfd_create("drvgpu", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (file.Get() < 0 && (errno == EMFILE || errno == ENFILE)) {
        throw OutOfMemory("shared pages need a descriptor, and the process may open no more");
    }
    if (file.Get() < 0 || ftruncate(file.Get(), static_cast<off_t>(bytes)) != 0 ||
        fcntl(file.Get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
        throw std::system_error(errno, std::generic_category(), "creating shareable memory");
    }
    return file;
}

std::shared_ptr<void> MapMemoryFile(int descriptor, std::size_t bytes) {
    struct stat file{};
    struct statfs system{};
    const int seals = fcntl(descriptor, F_GET_SEALS);
    if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(descriptor, &file) != 0 ||
        fstatfs(descriptor, &system) != 0 || system.f_type != TMPFS_MAGIC) {
        throw InvalidArgument("the descriptor is not that of shareable host memory");
    }
    if (static_cast<std::size_t>(file.st_size) != bytes) {
        throw InvalidArgument("the shared pages have " + std::to_string(file.st_size) +
                              " bytes, not " + std::to_string(bytes));
    }
    return MapShared(descriptor, bytes);
}

Descriptor LockByte(int descriptor, std::size_t offset) {
    // A lock belongs to one opening of the file, and a descriptor that was sent shares the
    // sender's.
    Descriptor own(
        open(("/proc/self/fd/" + std::to_string(descriptor)).c_str(), O_RDWR | O_CLOEXEC));
    struct flock byte = DescribeByte(offset);
    if (own.Get() >= 0 && fcntl(own.Get(), F_OFD_SETLK, &byte) == 0) return own;
    throw std::system_error(errno, std::generic_category(), "locking shared memory");
}

bool IsByteLocked(int descriptor, std::size_t offset) {
    struct flock byte = DescribeByte(offset);
    if (fcntl(descriptor, F_OFD_GETLK, &byte) == 0) return byte.l_type != F_UNLCK;
    throw std::system_error(errno, std::generic_category(), "testing a lock of shared memory");
}

std::shared_ptr<void> AllocateRemappable(std::size_t bytes) {
    return MapShared(-1, bytes);
}

std::shared_ptr<void> MapAgain(void* address, void* remappable, std::size_t bytes) {
    // An old size of 0 asks for a second mapping, and leaves the first.
    if (mremap(remappable, 0, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, address) == MAP_FAILED) {
        ThrowNoRoomToShare(bytes);
    }
    return {
        address, [bytes](void* dying) {
            if (IsForkedChild()) return;
            // If this fails, the pages stay until the reservation goes.
            static_cast<void>(mmap(dying, bytes, PROT_NONE,
                                   MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
        }};
}

}  // namespace drv_gpu_lib::detail
