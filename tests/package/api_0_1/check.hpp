#pragma once

// A user's program that names all of the public API of version 0.1. Every later version must build
// and pass it as it stands, so a change to the library never comes with a change here. Structs are
// also filled in by position, since users' programs depend on the order of their fields.

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"

namespace api {

using namespace drv_gpu_lib;
using Bytes = std::vector<std::uint8_t>;

/// Prints a claim that does not hold, and makes the program fail at its end.
void Check(bool holds, const char* claim, const char* file, int line);

template <typename Error, typename Action>
[[nodiscard]] bool Throws(const Action& action) {
    try {
        action();
    } catch (const Error&) {
        return true;
    }
    return false;
}

[[nodiscard]] bool Contains(const std::string& text, const std::string& part);
/// Bytes that depend on their position.
[[nodiscard]] Bytes MakeBytes(std::size_t size);
[[nodiscard]] Bytes Read(IMemoryBuffer& buffer);
/// Whether the whole buffer gives back what is copied into it.
[[nodiscard]] bool KeepsBytes(IMemoryBuffer& buffer);
/// The number of messages that the error handler has had since the last call. Messages that nobody
/// asks for make the program fail.
[[nodiscard]] int TakeErrors();

void UseMemory(IBackend& backend, const std::string& folder);
void UseCopies(IBackend& backend, const std::string& folder);
void UseOwnClasses(IBackend& backend);
void UseInterop(IBackend& backend);
void UseCuda(IBackend& backend);

}  // namespace api

#define CHECK(...) ::api::Check(static_cast<bool>(__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)
#define CHECK_THROWS(Error, ...) \
    CHECK(::api::Throws<Error>([&] { static_cast<void>(__VA_ARGS__); }))
