#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <string>

namespace drv_gpu_lib::test {

class TemporaryFolder {
public:
    TemporaryFolder() : path_(std::filesystem::temp_directory_path() / "drvgpu-test-XXXXXX") {
        if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot make " + path_);
    }
    TemporaryFolder(const TemporaryFolder&) = delete;
    TemporaryFolder& operator=(const TemporaryFolder&) = delete;
    ~TemporaryFolder() {
        std::error_code ignored;
        std::filesystem::remove_all(path_, ignored);
    }

    [[nodiscard]] std::string GetPath(const std::string& name) const { return path_ + "/" + name; }

    /// Returns the file's path.
    [[nodiscard]] std::string Write(const std::string& name, const std::string& contents) const {
        std::ofstream(GetPath(name), std::ios::binary) << contents;
        return GetPath(name);
    }

    [[nodiscard]] std::string Read(const std::string& name) const {
        std::ostringstream contents;
        contents << std::ifstream(GetPath(name), std::ios::binary).rdbuf();
        return contents.str();
    }

private:
    std::string path_;
};

}  // namespace drv_gpu_lib::test
