/* DrvGPU for C99, and for every language that can call it.
 *
 * A call that can fail returns a status, and leaves its results untouched if it does. Any of them
 * gives DRVGPU_INVALID_ARGUMENT for a null handle, and DRVGPU_DEVICE_ERROR if the driver fails. No
 * exception leaves a call. All are thread-safe, and handles may be released in any order. A null
 * stream is the device's default one. */
#ifndef DRVGPU_DRV_GPU_H
#define DRVGPU_DRV_GPU_H

/* NOLINTBEGIN(modernize-use-using, performance-enum-size, readability-identifier-naming): C. */
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct drvgpu_device drvgpu_device;
typedef struct drvgpu_buffer drvgpu_buffer;
typedef struct drvgpu_stream drvgpu_stream;

typedef enum drvgpu_status {
    DRVGPU_OK = 0,
    DRVGPU_INVALID_ARGUMENT = 1, /**< The call was wrong, and changed nothing. */
    DRVGPU_OUT_OF_MEMORY = 2,
    DRVGPU_UNSUPPORTED = 3, /**< The build, the driver or the device lacks it. */
    DRVGPU_DEVICE_ERROR = 4,
    DRVGPU_OTHER_ERROR = 5
} drvgpu_status;

/** The values of a `memory_type`. */
enum {
    DRVGPU_MEMORY_DEVICE = 0,
    DRVGPU_MEMORY_HOST = 1,
    DRVGPU_MEMORY_SHARED = 2, /**< Pinned. */
    DRVGPU_MEMORY_SVM = 3,
    DRVGPU_MEMORY_UNIFIED = 4
};

/** Of all memory types. Later versions add fields only at the end. */
typedef struct drvgpu_statistics {
    size_t live_bytes;
    size_t live_count;
    size_t peak_bytes;
    size_t total_bytes;
    size_t total_count;
    size_t reserved_bytes;
    size_t peak_reserved_bytes;
} drvgpu_statistics;

const char* drvgpu_version(void);
/** The message of this thread's last failed call, valid until its next. Never null. */
const char* drvgpu_last_error(void);

/** `backend` is "cuda", "hip", "opencl", "cpu" or "auto". A missing one is DRVGPU_UNSUPPORTED. */
drvgpu_status drvgpu_open(const char* backend, int index, drvgpu_device** device);
/** The same, with the pool that the whole process shares, Python's libraries included. */
drvgpu_status drvgpu_open_shared(const char* backend, int index, drvgpu_device** device);
/** Null is fine. Buffers and streams stay valid. */
void drvgpu_close(drvgpu_device* device);
/** Valid while the device is open. Empty for null. */
const char* drvgpu_device_name(const drvgpu_device* device);
/** Waits for all work on the device. */
drvgpu_status drvgpu_synchronize(drvgpu_device* device);
/** Gives idle memory back to the driver. */
drvgpu_status drvgpu_trim(drvgpu_device* device);
/** Limits the memory of a type that is held from the driver. */
drvgpu_status drvgpu_set_budget(drvgpu_device* device, int memory_type, size_t bytes);
/** `size` is sizeof(drvgpu_statistics). Fields that this version does not know are zeroed. */
drvgpu_status drvgpu_get_statistics(drvgpu_device* device, drvgpu_statistics* statistics,
                                    size_t size);

drvgpu_status drvgpu_stream_create(drvgpu_device* device, drvgpu_stream** stream);
/** Wraps a cudaStream_t, hipStream_t or cl_command_queue, which may be destroyed after the last
 * call that names the result. */
drvgpu_status drvgpu_stream_borrow(drvgpu_device* device, void* native, drvgpu_stream** stream);
/** Null is fine. It does not wait. */
void drvgpu_stream_destroy(drvgpu_stream* stream);
/** The cudaStream_t, hipStream_t or cl_command_queue. */
drvgpu_status drvgpu_stream_native(drvgpu_device* device, drvgpu_stream* stream, void** native);
drvgpu_status drvgpu_stream_synchronize(drvgpu_device* device, drvgpu_stream* stream);

/** Pooled memory for `stream`. It fails with DRVGPU_OUT_OF_MEMORY, and with DRVGPU_UNSUPPORTED for
 *  a type that the device lacks. */
drvgpu_status drvgpu_allocate(drvgpu_device* device, size_t bytes, int memory_type,
                              drvgpu_stream* stream, drvgpu_buffer** buffer);
/** Frees after the work on the buffer's streams, without waiting for it. Null is fine. */
void drvgpu_free(drvgpu_buffer* buffer);
/** 0 for null. */
size_t drvgpu_buffer_size(const drvgpu_buffer* buffer);
/** Gives the buffer to kernels on `stream`, which becomes one of its streams. The pointer of an
 *  OpenCL Device buffer is its cl_mem. */
drvgpu_status drvgpu_device_pointer(drvgpu_buffer* buffer, drvgpu_stream* stream, void** pointer);
/** Waits for the buffer's streams, and gives it to the host. Device memory is an invalid
 *  argument. */
drvgpu_status drvgpu_host_pointer(drvgpu_buffer* buffer, void** pointer);

/** These run after the work on their buffers' streams, and are complete on return. A range outside
 *  a buffer is an invalid argument. */
drvgpu_status drvgpu_copy_from_host(drvgpu_buffer* dst, size_t offset, const void* src,
                                    size_t bytes);
drvgpu_status drvgpu_copy_to_host(void* dst, drvgpu_buffer* src, size_t offset, size_t bytes);
drvgpu_status drvgpu_copy(drvgpu_buffer* dst, size_t dst_offset, drvgpu_buffer* src,
                          size_t src_offset, size_t bytes);
/** In order on `stream`. Between Device and Shared buffers it does not block. */
drvgpu_status drvgpu_copy_async(drvgpu_buffer* dst, size_t dst_offset, drvgpu_buffer* src,
                                size_t src_offset, size_t bytes, drvgpu_stream* stream);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-use-using, performance-enum-size, readability-identifier-naming) */

#endif
