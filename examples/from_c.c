/* The C API: a round trip through the device, on a stream. */

#include <DrvGPU/drv_gpu.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void Check(drvgpu_status status) {
    if (status == DRVGPU_OK) return;
    fprintf(stderr, "%s\n", drvgpu_last_error());
    _Exit(status == DRVGPU_UNSUPPORTED ? 77 : 1);
}

int main(void) {
    const char greeting[] = "there and back";
    drvgpu_device* gpu = NULL;
    drvgpu_stream* stream = NULL;
    drvgpu_buffer* on_device = NULL;
    drvgpu_buffer* pinned = NULL;
    void* text = NULL;
    drvgpu_statistics statistics;

    Check(drvgpu_open("auto", 0, &gpu));
    Check(drvgpu_stream_create(gpu, &stream));
    Check(drvgpu_allocate(gpu, sizeof greeting, DRVGPU_MEMORY_DEVICE, stream, &on_device));
    Check(drvgpu_allocate(gpu, sizeof greeting, DRVGPU_MEMORY_SHARED, stream, &pinned));

    Check(drvgpu_copy_from_host(on_device, 0, greeting, sizeof greeting));
    Check(drvgpu_copy_async(pinned, 0, on_device, 0, sizeof greeting, stream));
    drvgpu_free(on_device); /* It goes when the copy is done. */
    Check(drvgpu_host_pointer(pinned, &text));

    Check(drvgpu_get_statistics(gpu, &statistics, sizeof statistics));
    printf("%s: %s, at most %zu bytes\n", drvgpu_device_name(gpu), (const char*)text,
           statistics.peak_bytes);
    const int same = strcmp((const char*)text, greeting) == 0;

    drvgpu_free(pinned);
    drvgpu_stream_destroy(stream);
    drvgpu_close(gpu);
    return same ? 0 : 1;
}
