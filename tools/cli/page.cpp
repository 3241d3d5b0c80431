#include "tools/cli/page.hpp"

#include <filesystem>
#include <fstream>
#include <string_view>

#include "DrvGPU/memory/copy.hpp"
#include "page_files.inc"

namespace drv_gpu_lib::cli {
namespace {

/// JSON in which nothing can end the script element around it.
std::string DumpForScript(const Json& data) {
    std::string text;
    for (const char letter : Dump(data, -1)) {
        text += letter == '<' ? std::string_view("\\u003c") : std::string_view(&letter, 1);
    }
    return text;
}

}  // namespace

void CheckPagePath(const std::string& path) {
    const std::filesystem::path folder = std::filesystem::path(path).parent_path();
    std::error_code error;
    if (path.empty() || path == "-") throw InvalidArgument("the page needs a file's name");
    if (std::filesystem::is_directory(path, error))
        throw InvalidArgument(path + ": it is a directory; name a file in it");
    if (!folder.empty() && !std::filesystem::is_directory(folder, error))
        throw InvalidArgument(path + ": there is no directory " + folder.string());
    if (std::filesystem::is_other(path, error))
        throw InvalidArgument(path + ": it is not a regular file");
    const std::filesystem::path extension = std::filesystem::path(path).extension();
    if (extension == ".html" || extension == ".htm") return;
    if (char first = '<'; std::ifstream(path) >> first && first != '<')
        throw InvalidArgument(path + ": it exists and is not a page, so it is not replaced");
}

void WritePage(const std::string& path, Page page, const Json& data) {
    std::string html = kPageHtml;
    const auto fill = [&](std::string_view mark, const std::string& text) {
        html.replace(html.find(mark), mark.size(), text);
    };
    fill("/* style */", kPageCss);
    fill("/* script */", std::string(kChartsJs) + (page == Page::Report ? kReportJs : kBenchJs));
    // Last, because the data may hold any text, the marks included.
    fill("/* data */", DumpForScript(data));
    WriteFile(path, html.data(), html.size());
}

}  // namespace drv_gpu_lib::cli
