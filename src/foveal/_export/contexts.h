/* What a launcher keeps in each CUDA context: kernels, tables and counters.
 *
 * The driver frees them with their context. Contexts and streams go by their ids, which unlike handles never recur.
 */

#include <stdlib.h>

enum { FOVEAL_NEXT_VARIANT = -1, FOVEAL_BUCKETS = 256, FOVEAL_COUNTER_BYTES = 32, FOVEAL_POOL_BYTES = 64 << 10 };

#define FOVEAL_MATCH(condition) FOVEAL_TRY((condition) ? 0 : (int)FOVEAL_NEXT_VARIANT)
#define FOVEAL_REQUIRE(condition) FOVEAL_TRY((condition) ? 0 : (int)FOVEAL_ERROR_INVALID_VALUE)

typedef struct {
    const char *entry;
    const uint64_t *image;
    int capability;
    unsigned threads;
    int shared_memory;
} foveal_kernel;

typedef struct {
    const uint64_t *contents;
    size_t size;
    size_t zeros;
} foveal_table;

typedef struct foveal_counter {
    struct foveal_counter *next;
    unsigned long long stream;
    int64_t address;
} foveal_counter;

typedef union {
    void *function;
    int64_t address;
} foveal_resource;

typedef struct foveal_context {
    struct foveal_context *next;
    unsigned long long id;
    int capability;
    int multiprocessors;
    int shared_memory;
    foveal_resource *resources; /* Kernels and tables, each zero until its first use. */
    foveal_counter *counters[FOVEAL_BUCKETS];
    int64_t pool;
    int64_t pool_left;
} foveal_context;

typedef struct {
    pthread_mutex_t lock; /* Over the contexts and all that they hold. */
    foveal_context *contexts;
    size_t resources;
} foveal_launcher;

typedef struct {
    foveal_launcher *launcher;
    NineToothedStream stream;
    foveal_context *context;
    int has_pushed;
} foveal_call;

FOVEAL_HELPER int foveal_find_context(foveal_launcher *launcher, unsigned long long id, foveal_context **found) {
    int device, major, minor, multiprocessors, shared;
    for (*found = launcher->contexts; *found; *found = (*found)->next)
        if ((*found)->id == id) return 0;
    FOVEAL_TRY(FOVEAL_CUDA(cuCtxGetDevice)(&device));
    FOVEAL_TRY(FOVEAL_CUDA(cuDeviceGetAttribute)(&major, FOVEAL_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
    FOVEAL_TRY(FOVEAL_CUDA(cuDeviceGetAttribute)(&minor, FOVEAL_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device));
    FOVEAL_TRY(
        FOVEAL_CUDA(cuDeviceGetAttribute)(&multiprocessors, FOVEAL_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));
    FOVEAL_TRY(
        FOVEAL_CUDA(cuDeviceGetAttribute)(&shared, FOVEAL_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device));
    const size_t size = sizeof(foveal_context) + launcher->resources * sizeof(foveal_resource);
    foveal_context *context = (foveal_context *)calloc(1, size);
    if (!context) return FOVEAL_ERROR_OUT_OF_MEMORY;
    context->next = launcher->contexts;
    context->id = id;
    context->capability = 10 * major + minor;
    context->multiprocessors = multiprocessors;
    context->shared_memory = shared;
    context->resources = (foveal_resource *)(context + 1);
    *found = launcher->contexts = context;
    return 0;
}

/* A thread without a current context borrows the stream's, until `foveal_leave`. */
FOVEAL_HELPER int foveal_enter(foveal_call *call) {
    void *handle = NULL;
    unsigned long long id;
    FOVEAL_TRY(foveal_need_driver());
    FOVEAL_TRY(FOVEAL_CUDA(cuCtxGetCurrent)(&handle));
    if (!handle) {
        /* The default streams, 0 to 2, have no context of their own. */
        if ((uintptr_t)call->stream <= 2) return FOVEAL_ERROR_INVALID_CONTEXT;
        FOVEAL_TRY(FOVEAL_CUDA(cuStreamGetCtx)(call->stream, &handle));
        FOVEAL_TRY(FOVEAL_CUDA(cuCtxPushCurrent_v2)(handle));
        call->has_pushed = 1;
    }
    FOVEAL_TRY(FOVEAL_CUDA(cuCtxGetId)(handle, &id));
    pthread_mutex_lock(&call->launcher->lock);
    const int result = foveal_find_context(call->launcher, id, &call->context);
    pthread_mutex_unlock(&call->launcher->lock);
    return result;
}

FOVEAL_HELPER int foveal_leave(foveal_call *call, int result) {
    void *handle;
    if (call->has_pushed) FOVEAL_CUDA(cuCtxPopCurrent_v2)(&handle);
    return result == FOVEAL_NEXT_VARIANT ? (int)FOVEAL_ERROR_INVALID_VALUE : result;
}

/* On a stream of its own, and relaxed, so that it neither waits for the caller's work nor disturbs a capture. */
FOVEAL_HELPER int foveal_upload(const foveal_table *table, int64_t *address) {
    int mode = FOVEAL_STREAM_CAPTURE_MODE_RELAXED;
    foveal_address memory = 0;
    void *stream = NULL;
    FOVEAL_TRY(FOVEAL_CUDA(cuThreadExchangeStreamCaptureMode)(&mode));
    int result = FOVEAL_CUDA(cuStreamCreate)(&stream, FOVEAL_STREAM_NON_BLOCKING);
    if (!result) {
        result = FOVEAL_CUDA(cuMemAlloc_v2)(&memory, table->size + table->zeros);
        if (!result && table->size)
            result = FOVEAL_CUDA(cuMemcpyHtoDAsync_v2)(memory, table->contents, table->size, stream);
        if (!result && table->zeros)
            result = FOVEAL_CUDA(cuMemsetD8Async)(memory + table->size, 0, table->zeros, stream);
        if (!result) result = FOVEAL_CUDA(cuStreamSynchronize)(stream);
        if (!result) *address = (int64_t)memory;
        if (result && memory) FOVEAL_CUDA(cuMemFree_v2)(memory);
        FOVEAL_CUDA(cuStreamDestroy_v2)(stream);
    }
    FOVEAL_CUDA(cuThreadExchangeStreamCaptureMode)(&mode);
    return result;
}

/* From sm_90 on, Triton's code is for one architecture alone. Before that, later minor versions run it too. */
FOVEAL_HELPER int foveal_runs_on(int code, int device) {
    return code == device || (code < 90 && code < device && code / 10 == device / 10);
}

FOVEAL_HELPER int foveal_load(const foveal_kernel *kernel, const foveal_context *context, void **loaded) {
    int mode = FOVEAL_STREAM_CAPTURE_MODE_RELAXED;
    void *module_handle = NULL, *function = NULL;
    if (!foveal_runs_on(kernel->capability, context->capability)) return FOVEAL_ERROR_NO_BINARY_FOR_GPU;
    if (kernel->shared_memory > context->shared_memory) return FOVEAL_ERROR_LAUNCH_OUT_OF_RESOURCES;
    FOVEAL_TRY(FOVEAL_CUDA(cuThreadExchangeStreamCaptureMode)(&mode));
    int result = FOVEAL_CUDA(cuModuleLoadData)(&module_handle, kernel->image);
    if (!result) {
        result = FOVEAL_CUDA(cuModuleGetFunction)(&function, module_handle, kernel->entry);
        if (!result && kernel->shared_memory > 48 << 10) {
            result = FOVEAL_CUDA(cuFuncSetAttribute)(function, FOVEAL_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                                     kernel->shared_memory);
            if (!result) result = FOVEAL_CUDA(cuFuncSetCacheConfig)(function, FOVEAL_FUNC_CACHE_PREFER_SHARED);
        }
        if (result) FOVEAL_CUDA(cuModuleUnload)(module_handle);
        else *loaded = function;
    }
    FOVEAL_CUDA(cuThreadExchangeStreamCaptureMode)(&mode);
    return result;
}

FOVEAL_HELPER int foveal_need_kernel(foveal_call *call, int number, const foveal_kernel *kernel, void **function) {
    void **kept = &call->context->resources[number].function;
    pthread_mutex_lock(&call->launcher->lock);
    const int result = *kept ? 0 : foveal_load(kernel, call->context, kept);
    *function = *kept;
    pthread_mutex_unlock(&call->launcher->lock);
    return result;
}

FOVEAL_HELPER int foveal_need_table(foveal_call *call, int number, const foveal_table *table, int64_t *address) {
    int64_t *kept = &call->context->resources[number].address;
    pthread_mutex_lock(&call->launcher->lock);
    const int result = *kept ? 0 : foveal_upload(table, kept);
    *address = *kept;
    pthread_mutex_unlock(&call->launcher->lock);
    return result;
}

FOVEAL_HELPER int foveal_new_counter(foveal_context *context, int64_t *address) {
    const foveal_table zeros = {NULL, 0, FOVEAL_POOL_BYTES};
    if (!context->pool_left) {
        FOVEAL_TRY(foveal_upload(&zeros, &context->pool));
        context->pool_left = FOVEAL_POOL_BYTES;
    }
    context->pool_left -= FOVEAL_COUNTER_BYTES;
    *address = context->pool + context->pool_left;
    return 0;
}

FOVEAL_HELPER int foveal_counter_of(foveal_context *context, unsigned long long stream, int64_t *address) {
    foveal_counter **bucket = &context->counters[stream % FOVEAL_BUCKETS], *counter = *bucket;
    while (counter && counter->stream != stream) counter = counter->next;
    if (counter) {
        *address = counter->address;
        return 0;
    }
    FOVEAL_TRY(foveal_new_counter(context, address));
    counter = (foveal_counter *)malloc(sizeof *counter);
    if (!counter) return FOVEAL_ERROR_OUT_OF_MEMORY;
    counter->next = *bucket;
    counter->stream = stream;
    counter->address = *address;
    *bucket = counter;
    return 0;
}

/* A stream's launches run in turn, and share one. A graph may be replayed on any stream, so a capture gets its own. */
FOVEAL_HELPER int foveal_need_counter(foveal_call *call, int64_t *address) {
    int capturing;
    unsigned long long id = 0;
    FOVEAL_TRY(FOVEAL_CUDA(cuStreamIsCapturing)(call->stream, &capturing));
    if (!capturing) FOVEAL_TRY(FOVEAL_CUDA(cuStreamGetId)(call->stream, &id));
    pthread_mutex_lock(&call->launcher->lock);
    const int result =
        capturing ? foveal_new_counter(call->context, address) : foveal_counter_of(call->context, id, address);
    pthread_mutex_unlock(&call->launcher->lock);
    return result;
}

FOVEAL_HELPER int foveal_start(foveal_call *call, const foveal_kernel *kernel, void *function, int64_t programs,
                               void **parameters) {
    if (programs == 0) return 0;
    return FOVEAL_CUDA(cuLaunchKernel)(function, (unsigned)programs, 1, 1, kernel->threads, 1, 1,
                                       (unsigned)kernel->shared_memory, call->stream, parameters, NULL);
}
