/* A CUDA driver that runs nothing and logs what it is asked, as lines of JSON. Device memory is host memory.
 *
 * It is compiled against the real cuda.h, which settles its prototypes and the names of its symbols.
 */

#include <cuda.h>
#include <elf.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct CUctx_st { unsigned long long id; int device; };
struct CUstream_st { unsigned long long id; CUcontext context; int capturing; };
struct CUmod_st { unsigned long long context; const char *image; };
struct CUfunc_st { struct CUmod_st module; int shared, count, sizes[512]; };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned long long ids;
static int captures, failure_code;
static char failing[64];
static __thread CUcontext current, below;
static __thread CUstreamCaptureMode mode;
static const int capability[] = {90, 90, 90, 86}, multiprocessors[] = {132, 20, 132, 84};
static const int shared_memory[] = {227 << 10, 227 << 10, 64 << 10, 99 << 10};

static unsigned long long next_id(void) { return __atomic_add_fetch(&ids, 1, __ATOMIC_RELAXED); }

static FILE *begin(const char *call) {
    pthread_mutex_lock(&lock);
    FILE *log = fopen(getenv("MOCK_CUDA_LOG"), "a");
    fprintf(log, "{\"call\": \"%s\", \"context\": %llu", call, current ? current->id : 0);
    return log;
}

static CUresult end(FILE *log) {
    fputs("}\n", log);
    fclose(log);
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

#define LIST(log, name, values, count)     \
    fputs(", \"" name "\": [", log);       \
    for (int i = 0; i < (int)(count); i++) \
        fprintf(log, "%s%llu", i ? ", " : "", (unsigned long long)(values)[i]); \
    fputc(']', log)
#define MAY_FAIL() if (!strcmp(failing, __func__)) return failing[0] = 0, (CUresult)failure_code
#define IN_CONTEXT() MAY_FAIL(); if (!current) return CUDA_ERROR_INVALID_CONTEXT
#define UNSAFE_IN_CAPTURE() \
    if (captures && mode != CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
#define NOT_CAPTURING(stream) if ((stream) && (stream)->capturing) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED

/* Controls for tests. */

void mock_fail(const char *function, int code) { strcpy(failing, function), failure_code = code; }
void mock_capture(CUstream stream, int on) { captures += on - stream->capturing, stream->capturing = on; }
int mock_capture_mode(void) { return mode; }
/* As if it had been destroyed, and the next one had got its handle. */
void mock_renew(CUcontext context) { context->id = next_id(); }

/* Contexts and streams. */

CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult code, const char **text) { return *text = code ? "mocked" : "none", CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *result) { return *result = 13000, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    MAY_FAIL();
    if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) *value = multiprocessors[device];
    else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = capability[device] / 10;
    else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = capability[device] % 10;
    else if (attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) *value = shared_memory[device];
    else return CUDA_ERROR_INVALID_VALUE;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = malloc(sizeof **context);
    **context = (struct CUctx_st){next_id(), device};
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { MAY_FAIL(); return *context = current, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return below = current, current = context, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *context) { return *context = current, current = below, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { IN_CONTEXT(); return *device = current->device, CUDA_SUCCESS; }
CUresult cuCtxGetId(CUcontext context, unsigned long long *id) { MAY_FAIL(); return *id = context->id, CUDA_SUCCESS; }

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    IN_CONTEXT();
    if (flags != CU_STREAM_NON_BLOCKING) return CUDA_ERROR_INVALID_VALUE;
    *stream = malloc(sizeof **stream);
    **stream = (struct CUstream_st){next_id(), current, 0};
    return end(begin("create stream"));
}

CUresult cuStreamDestroy(CUstream stream) { return free(stream), end(begin("destroy stream")); }
CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) { return *context = stream->context, CUDA_SUCCESS; }

CUresult cuStreamSynchronize(CUstream stream) {
    IN_CONTEXT(); UNSAFE_IN_CAPTURE(); NOT_CAPTURING(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamGetId(CUstream stream, unsigned long long *id) {
    IN_CONTEXT(); NOT_CAPTURING(stream);
    return *id = stream ? stream->id : current->id, CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    IN_CONTEXT();
    *status = stream && stream->capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *other) {
    const CUstreamCaptureMode old = mode;
    return mode = *other, *other = old, CUDA_SUCCESS;
}

/* Memory. */

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    IN_CONTEXT(); UNSAFE_IN_CAPTURE();
    if (!size) return CUDA_ERROR_INVALID_VALUE;
    *address = (CUdeviceptr)memset(aligned_alloc(256, (size + 255) / 256 * 256), 0xAB, size);
    FILE *log = begin("allocate");
    fprintf(log, ", \"address\": %llu, \"size\": %zu", *address, size);
    return end(log);
}

CUresult cuMemFree(CUdeviceptr address) { return free((void *)address), end(begin("free")); }
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t n) { return memcpy((void *)to, from, n), CUDA_SUCCESS; }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) { return memcpy(to, (void *)from, size), CUDA_SUCCESS; }
CUresult cuCtxSynchronize(void) { IN_CONTEXT(); return CUDA_SUCCESS; }

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    IN_CONTEXT(); NOT_CAPTURING(stream);
    return cuMemcpyHtoD(to, from, size);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
    IN_CONTEXT(); NOT_CAPTURING(stream);
    return memset((void *)to, value, size), CUDA_SUCCESS;
}

/* Kernels. */

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    IN_CONTEXT(); UNSAFE_IN_CAPTURE();
    if (memcmp(image, ELFMAG, 4) && memcmp(image, "FAKE", 4)) return CUDA_ERROR_INVALID_IMAGE;
    *module = malloc(sizeof **module);
    **module = (struct CUmod_st){current->id, image};
    return end(begin("load"));
}

CUresult cuModuleUnload(CUmodule module) { return free(module), end(begin("unload")); }

/* The sizes of an entry's parameters, from the cubin's own records of them. */
static int read_sizes(const char *image, const char *name, CUfunction function) {
    const Elf64_Ehdr *header = (const void *)image;
    const Elf64_Shdr *sections = (const void *)(image + header->e_shoff);
    for (int s = 0; s < header->e_shnum; s++) {
        const char *title = image + sections[header->e_shstrndx].sh_offset + sections[s].sh_name;
        if (strncmp(title, ".nv.info.", 9) || strcmp(title + 9, name)) continue;
        const unsigned *word = (const void *)(image + sections[s].sh_offset), *stop = word + sections[s].sh_size / 4;
        for (; word < stop; word += 1 + ((*word & 255) == 4 ? (*word >> 16) / 4 : 0))
            if ((*word & 0xFFFF) == 0x1704) function->sizes[word[2] & 0xFFFF] = word[3] >> 18, function->count++;
        return 1;
    }
    return 0;
}

/* A fake image is "FAKE", then a byte for the size of each parameter. */
CUresult cuModuleGetFunction(CUfunction *result, CUmodule module, const char *name) {
    IN_CONTEXT();
    CUfunction function = *result = calloc(1, sizeof *function);
    function->module = *module, function->shared = 48 << 10;
    if (module->image[0] != 'F') return read_sizes(module->image, name, function) ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
    for (const char *size = module->image + 4; *size; size++) function->sizes[function->count++] = (unsigned char)*size;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) {
    return function && config == CU_FUNC_CACHE_PREFER_SHARED ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    IN_CONTEXT();
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > shared_memory[current->device])
        return CUDA_ERROR_INVALID_VALUE;
    return function->shared = value, CUDA_SUCCESS;
}

/* The map gets a number, by which a launch's log refers to this one's, its address in the third word, and ones. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    IN_CONTEXT();
    if ((uintptr_t)map % 128 || (uintptr_t)address % 16) return CUDA_ERROR_INVALID_VALUE;
    for (unsigned a = 0; a < rank; a++)
        if (!shape[a] || box[a] - 1 > 255 || steps[a] != 1 || (a && (strides[a - 1] % 16 || strides[a - 1] >> 40)))
            return CUDA_ERROR_INVALID_VALUE;
    memset(map, 0xFF, sizeof *map);
    const int codes[] = {type, interleave, swizzle, promotion, fill};
    FILE *log = begin("encode");
    map->opaque[0] = next_id();
    map->opaque[2] = (uintptr_t)address;
    fprintf(log, ", \"number\": %llu, \"address\": %zu", (unsigned long long)map->opaque[0], (size_t)address);
    LIST(log, "shape", shape, rank);
    LIST(log, "strides", strides, rank - 1);
    LIST(log, "box", box, rank);
    LIST(log, "codes", codes, 5);
    return end(log);
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                        unsigned threads_z, unsigned shared, CUstream stream, void **parameters, void **extra) {
    IN_CONTEXT();
    if (function->module.context != current->id || (stream && stream->context != current))
        return CUDA_ERROR_INVALID_HANDLE;
    if (!x || x >> 31 || y * z * threads_y * threads_z != 1 || (int)shared > function->shared || extra)
        return CUDA_ERROR_INVALID_VALUE;
    FILE *log = begin("launch");
    fprintf(log, ", \"programs\": %u, \"threads\": %u, \"shared\": %u, \"stream\": %zu", x, threads, shared,
            (size_t)stream);
    fprintf(log, ", \"image\": %zu, \"parameters\": \"", (size_t)function->module.image);
    for (int p = 0; p < function->count; p++) {
        for (int b = 0; b < function->sizes[p]; b++) fprintf(log, "%02x", ((unsigned char *)parameters[p])[b]);
        fputc(' ', log);
    }
    fputc('"', log);
    return end(log);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters, void **extra) {
    if (c->numAttrs) return CUDA_ERROR_INVALID_VALUE;
    return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ,
                          c->sharedMemBytes, c->hStream, parameters, extra);
}

CUresult cuTensorMapReplaceAddress(CUtensorMap *map, void *address) {
    IN_CONTEXT();
    if ((uintptr_t)map % 128 || (uintptr_t)address % 16) return CUDA_ERROR_INVALID_VALUE;
    map->opaque[2] = (uintptr_t)address;
    return CUDA_SUCCESS;
}
