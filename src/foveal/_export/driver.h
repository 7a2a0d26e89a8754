/* The CUDA driver, opened at the first launch so that neither its header nor its library is needed to build. */

#include <dlfcn.h>
#include <pthread.h>

#ifndef FOVEAL_CUDA_DRIVER
#define FOVEAL_CUDA_DRIVER "libcuda.so.1"
#endif

#define FOVEAL_TRY(call)                  \
    do {                                  \
        const int failure = (call);       \
        if (failure != 0) return failure; \
    } while (0)

/* The values of the driver's constants, whose names start with CU_ or CUDA_. */
enum {
    FOVEAL_ERROR_INVALID_VALUE = 1,
    FOVEAL_ERROR_OUT_OF_MEMORY = 2,
    FOVEAL_ERROR_INVALID_CONTEXT = 201,
    FOVEAL_ERROR_NO_BINARY_FOR_GPU = 209,
    FOVEAL_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND = 302,
    FOVEAL_ERROR_SHARED_OBJECT_INIT_FAILED = 303,
    FOVEAL_ERROR_LAUNCH_OUT_OF_RESOURCES = 701,
    FOVEAL_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
    FOVEAL_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
    FOVEAL_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
    FOVEAL_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,
    FOVEAL_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
    FOVEAL_FUNC_CACHE_PREFER_SHARED = 1,
    FOVEAL_STREAM_NON_BLOCKING = 1,
    FOVEAL_STREAM_CAPTURE_MODE_RELAXED = 2,
    FOVEAL_TENSOR_MAP_INTERLEAVE_NONE = 0,
    FOVEAL_TENSOR_MAP_L2_PROMOTION_L2_128B = 2,
    FOVEAL_TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0
};

typedef unsigned long long foveal_address;

/* Each by the name of its symbol, with its parameters. Handles are pointers, and enumerations are ints. */
#define FOVEAL_DRIVER_FUNCTIONS(X)                                                                             \
    X(cuDriverGetVersion, (int *))                                                                             \
    X(cuDeviceGetAttribute, (int *, int, int))                                                                 \
    X(cuCtxGetCurrent, (void **))                                                                              \
    X(cuCtxGetDevice, (int *))                                                                                 \
    X(cuCtxGetId, (void *, unsigned long long *))                                                              \
    X(cuCtxPushCurrent_v2, (void *))                                                                           \
    X(cuCtxPopCurrent_v2, (void **))                                                                           \
    X(cuStreamCreate, (void **, unsigned))                                                                     \
    X(cuStreamDestroy_v2, (void *))                                                                            \
    X(cuStreamGetCtx, (void *, void **))                                                                       \
    X(cuStreamGetId, (void *, unsigned long long *))                                                           \
    X(cuStreamIsCapturing, (void *, int *))                                                                    \
    X(cuStreamSynchronize, (void *))                                                                           \
    X(cuThreadExchangeStreamCaptureMode, (int *))                                                              \
    X(cuMemAlloc_v2, (foveal_address *, size_t))                                                               \
    X(cuMemFree_v2, (foveal_address))                                                                          \
    X(cuMemcpyHtoDAsync_v2, (foveal_address, const void *, size_t, void *))                                    \
    X(cuMemsetD8Async, (foveal_address, unsigned char, size_t, void *))                                        \
    X(cuModuleLoadData, (void **, const void *))                                                               \
    X(cuModuleUnload, (void *))                                                                                \
    X(cuModuleGetFunction, (void **, void *, const char *))                                                    \
    X(cuFuncSetAttribute, (void *, int, int))                                                                  \
    X(cuFuncSetCacheConfig, (void *, int))                                                                     \
    X(cuTensorMapEncodeTiled, (void *, int, uint32_t, void *, const uint64_t *, const uint64_t *,              \
                               const uint32_t *, const uint32_t *, int, int, int, int))                        \
    X(cuLaunchKernel, (void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *,   \
                       void **, void **))

#define FOVEAL_DECLARE(name, parameters) int(*name##_) parameters;
static struct {
    FOVEAL_DRIVER_FUNCTIONS(FOVEAL_DECLARE)
    int version;
    int failure;
} foveal_driver;

#define FOVEAL_CUDA(name) foveal_driver.name##_

static void foveal_find(void *library, const char *name, void *function) {
    void *symbol = dlsym(library, name);
    if (!symbol) foveal_driver.failure = FOVEAL_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND;
    memcpy(function, &symbol, sizeof symbol);
}

static void foveal_open_driver(void) {
    void *library = dlopen(FOVEAL_CUDA_DRIVER, RTLD_NOW);
    if (!library) {
        foveal_driver.failure = FOVEAL_ERROR_SHARED_OBJECT_INIT_FAILED;
        return;
    }
#define FOVEAL_FIND(name, parameters) foveal_find(library, #name, &foveal_driver.name##_);
    FOVEAL_DRIVER_FUNCTIONS(FOVEAL_FIND)
    if (!foveal_driver.failure) foveal_driver.failure = FOVEAL_CUDA(cuDriverGetVersion)(&foveal_driver.version);
}

FOVEAL_HELPER int foveal_need_driver(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, foveal_open_driver);
    return foveal_driver.failure;
}

/* A TMA descriptor, and the parameters that follow it. Axes go from the outermost inward. */
typedef struct {
    uint64_t map[16] __attribute__((aligned(128)));
    int32_t shape[5];
    int64_t strides[5];
} foveal_descriptor;

/* `form` is the element's type and size and the swizzle, then the box. `fields` are as for a tensor. */
FOVEAL_HELPER int foveal_describe(foveal_descriptor *descriptor, int rank, const int *form, const int64_t *fields) {
    const uint32_t ones[5] = {1, 1, 1, 1, 1};
    uint64_t shape[5] = {0}, strides[5] = {0};
    uint32_t box[5] = {0};
    int64_t last = 0;
    if (!foveal_fits(fields[0], 1, INT64_MAX, 16) || fields[2 * rank] != 1) return FOVEAL_ERROR_INVALID_VALUE;
    for (int axis = 0; axis < rank; axis++) {
        const int inward = rank - 1 - axis;
        const int64_t size = fields[1 + axis], stride = fields[1 + rank + axis];
        const int64_t bytes = foveal_multiply(stride, form[1]);
        if (!foveal_fits(size, 1, INT32_MAX, 1) || !foveal_fits(bytes, 0, (INT64_C(1) << 40) - 1, inward ? 16 : 1))
            return FOVEAL_ERROR_INVALID_VALUE;
        descriptor->shape[axis] = (int32_t)size;
        descriptor->strides[axis] = stride;
        shape[inward] = (uint64_t)size;
        box[inward] = (uint32_t)form[3 + axis];
        if (inward) strides[inward - 1] = (uint64_t)bytes;
        last = foveal_add(last, foveal_multiply(size - 1, bytes));
    }
    FOVEAL_TRY(FOVEAL_CUDA(cuTensorMapEncodeTiled)(
        descriptor->map, form[0], (uint32_t)rank, (void *)(uintptr_t)fields[0], shape, strides, box, ones,
        FOVEAL_TENSOR_MAP_INTERLEAVE_NONE, form[2], FOVEAL_TENSOR_MAP_L2_PROMOTION_L2_128B,
        FOVEAL_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
    /* With drivers up to CUDA 13.1, this bit must be clear for tensors under 128 KB. Triton 3.8 clears it too. */
    if (foveal_driver.version <= 13010 && foveal_fits(last, 0, (128 << 10) - 2, 1))
        descriptor->map[1] &= ~(UINT64_C(1) << 21);
    return 0;
}
