/* A program that links exported launchers, as a user's would: `program NAME FILE...`, with a file for each parameter.
 *
 * A file holds a `Header` and then the bytes of a tensor's storage, which are written back after the launch. It prints
 * the launcher's result. `launchers.h` includes the exports' headers and defines `launch`.
 */

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "launchers.h"

enum { ABSENT, ON_HOST, ON_DEVICE, MOST_AXES = 8, MOST_PARAMETERS = 16 };

typedef struct {
    int64_t place, offset, size;
    uint64_t shape[MOST_AXES];
    int64_t strides[MOST_AXES];
} Header;

static void *driver;

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "%s failed\n", what);
    exit(1);
}

#define CUDA(name, parameters, arguments)                    \
    do {                                                     \
        int(*function) parameters;                           \
        void *symbol = dlsym(driver, #name);                 \
        require(symbol != NULL, "finding " #name);           \
        memcpy(&function, &symbol, sizeof symbol);           \
        const int code = function arguments;                 \
        if (code) fprintf(stderr, "CUresult %d: ", code);    \
        require(code == 0, #name);                           \
    } while (0)

int main(int count, char **words) {
    static Header headers[MOST_PARAMETERS];
    static NineToothedTensor tensors[MOST_PARAMETERS];
    char *host[MOST_PARAMETERS];
    uint64_t memory[MOST_PARAMETERS];
    void *context, *stream;
    int device, result = 0;
    const int parameters = count - 2;

    require(parameters >= 0 && parameters <= MOST_PARAMETERS, "counting arguments");
    require((driver = dlopen("libcuda.so.1", RTLD_NOW)) != NULL, "opening the driver");
    CUDA(cuInit, (unsigned), (0));
    CUDA(cuDeviceGet, (int *, int), (&device, 0));
    CUDA(cuDevicePrimaryCtxRetain, (void **, int), (&context, device));
    CUDA(cuCtxSetCurrent, (void *), (context));
    CUDA(cuStreamCreate, (void **, unsigned), (&stream, 1));

    for (int p = 0; p < parameters; p++) {
        Header *header = &headers[p];
        FILE *file = fopen(words[2 + p], "rb");
        require(file && fread(header, sizeof *header, 1, file) == 1, "reading a header");
        host[p] = (char *)malloc(header->size + 1);
        require(fread(host[p], 1, header->size, file) == (size_t)header->size && !fclose(file), "reading data");
        if (header->place == ON_HOST) tensors[p].data = host[p];
        if (header->place != ON_DEVICE) continue;
        CUDA(cuMemAlloc_v2, (uint64_t *, size_t), (&memory[p], header->size));
        tensors[p].data = (void *)(uintptr_t)(memory[p] + header->offset);
        tensors[p].shape = header->shape;
        tensors[p].strides = header->strides;
    }

    /* The second round starts from the same data, and finds the kernels loaded and the counters used. */
    for (int round = 0; round < 2 && !result; round++) {
        for (int p = 0; p < parameters; p++)
            if (headers[p].place == ON_DEVICE)
                CUDA(cuMemcpyHtoD_v2, (uint64_t, const void *, size_t), (memory[p], host[p], headers[p].size));
        CUDA(cuCtxSynchronize, (void), ());
        result = launch(words[1], stream, tensors);
        CUDA(cuStreamSynchronize, (void *), (stream));
    }

    for (int p = 0; p < parameters; p++) {
        if (headers[p].place != ON_DEVICE) continue;
        CUDA(cuMemcpyDtoH_v2, (void *, uint64_t, size_t), (host[p], memory[p], headers[p].size));
        FILE *file = fopen(words[2 + p], "wb");
        require(file && fwrite(host[p], headers[p].size, 1, file) == 1 && !fclose(file), "writing data");
    }
    printf("%d\n", result);
    return 0;
}
