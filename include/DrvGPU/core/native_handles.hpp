#pragma once

// The vendors' handle types, declared as their own headers declare them, so that no SDK is needed.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
struct _cl_mem;
struct _cl_context;
struct _cl_device_id;
struct _cl_command_queue;
struct CUstream_st;
struct ihipStream_t;

using cl_mem = _cl_mem*;
using cl_context = _cl_context*;
using cl_device_id = _cl_device_id*;
using cl_command_queue = _cl_command_queue*;
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
