#pragma once

/// While this is on, each queue stops at the next "set_slowly" kernel that it comes to.
// NOLINTNEXTLINE(readability-identifier-naming): tests look it up by name.
extern "C" void drvgpu_hsa_hold_queues(bool hold);
