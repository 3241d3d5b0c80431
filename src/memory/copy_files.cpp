#include <map>
#include <utility>

#include "DrvGPU/memory/copy.hpp"
#include "src/memory/foreign_copies.hpp"
#include "src/memory/ordering.hpp"

namespace drv_gpu_lib {
namespace {

/// The bytes of a range, which must lie in a file of `size`.
std::size_t MeasureRange(const std::string& path, std::size_t size, FileRange range) {
    const std::size_t bytes =
        range.bytes == kUnlimited ? size - std::min(size, range.offset) : range.bytes;
    if (range.offset > size || bytes > size - range.offset) {
        throw InvalidArgument("'" + path + "' has " + std::to_string(size) +
                              " bytes, too few for " + std::to_string(bytes) + " at offset " +
                              std::to_string(range.offset));
    }
    return bytes;
}

/// The items that one context serves.
struct FileReads {
    std::vector<detail::Operand> ends;
    std::vector<detail::FilePiece> pieces;
};

}  // namespace

std::size_t ReadFile(const Destination& dst, const std::string& path, FileRange range) {
    return ReadFileBatch({{dst, range}}, path);
}

std::size_t ReadFileBatch(const std::vector<FileItem>& items, const std::string& path) {
    const detail::File file = detail::File::OpenToRead(path);
    const std::size_t size = file.GetSize();
    detail::PointerOwners owners;
    std::map<const void*, FileReads> by_context;
    std::vector<FileItem> foreign;
    std::size_t total = 0;
    for (const FileItem& item : items) {
        const std::size_t bytes = MeasureRange(path, size, item.range);
        total += bytes;
        detail::Operand to;
        try {
            to = detail::Resolve(bytes != 0 ? detail::Identify(item.dst, owners) : item.dst, bytes);
        } catch (const InvalidArgument& error) {
            throw InvalidArgument("cannot read '" + path + "': " + error.what());
        }
        if (to.foreign != nullptr) {
            foreign.push_back({item.dst, {item.range.offset, bytes}});
        } else if (bytes != 0) {
            const IBackend* const backend = to.endpoint.backend;
            FileReads& reads =
                by_context[backend == nullptr ? nullptr : backend->GetNativeContext()];
            reads.ends.push_back(std::move(to));
            reads.pieces.push_back({{}, item.range.offset, bytes});
        }
    }
    for (auto& entry : by_context) {
        FileReads& reads = entry.second;
        detail::RunOrdered(reads.ends, nullptr, [&](const detail::Channel& channel) {
            for (std::size_t i = 0; i < reads.ends.size(); ++i) {
                reads.pieces[i].memory = reads.ends[i].endpoint;
            }
            detail::EnqueueRead(channel, file, reads.pieces);
        });
    }
    for (const FileItem& item : foreign) {
        detail::InSteps(item.range.bytes, false,
                        [&](std::size_t at, std::byte* scratch, std::size_t step) {
                            file.Read(scratch, step, item.range.offset + at);
                            Copy(item.dst + at, scratch, step);
                        });
    }
    return total;
}

void WriteFile(const std::string& path, const Source& src, std::size_t bytes) {
    detail::Operand from = detail::Resolve(src, bytes);
    detail::File file = detail::File::OpenToReplace(path);
    if (from.foreign != nullptr) {
        detail::InSteps(bytes, false, [&](std::size_t at, std::byte* scratch, std::size_t step) {
            Copy(scratch, src + at, step);
            file.Write(scratch, step, at);
        });
    } else if (bytes != 0) {
        detail::RunOrdered<1>({&from}, nullptr, [&](const detail::Channel& channel) {
            detail::WriteToFile(channel, file, from.endpoint, bytes);
        });
    }
    file.Commit();
}

}  // namespace drv_gpu_lib
