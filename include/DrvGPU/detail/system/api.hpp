#pragma once

/// Marks what the shared library exports: the compiled parts that installed headers name.
#define DRVGPU_API __attribute__((visibility("default")))
/// For a class nested in an exported one, that only the library uses.
#define DRVGPU_PRIVATE __attribute__((visibility("hidden")))
