/* Exported by foveal for sm_90. Compile causal.c as C or C++, and link with -ldl -lpthread. */

#ifndef NINETOOTHED_H
#define NINETOOTHED_H

#include <stdint.h>

#define NINETOOTHED_TRUE 1
#define NINETOOTHED_FALSE 0
#define NINETOOTHED_NONE 0

enum NineToothedDataType {
    NINETOOTHED_INT8,
    NINETOOTHED_INT16,
    NINETOOTHED_INT32,
    NINETOOTHED_INT64,
    NINETOOTHED_UINT8,
    NINETOOTHED_UINT16,
    NINETOOTHED_UINT32,
    NINETOOTHED_UINT64,
    NINETOOTHED_FLOAT16,
    NINETOOTHED_BFLOAT16,
    NINETOOTHED_FLOAT32,
    NINETOOTHED_FLOAT64
};

/* `shape` and `strides` are host arrays, and strides count elements. `data` is device memory, except for a scalar. */
typedef struct {
    void *data;
    uint64_t *shape;
    int64_t *strides;
} NineToothedTensor;

/* A CUstream or cudaStream_t. */
typedef void *NineToothedStream;

/* A CUresult: 0 for success, and 1 for arguments that the launcher cannot serve. */
typedef int NineToothedResult;

#endif

#ifndef FOVEAL_FORMAT_causal
#define FOVEAL_FORMAT_causal 1

#ifdef __cplusplus
extern "C" {
#endif

/*
 * Attention under Causal(align=None) with scale 0.08838834764831845, by the hopper kernel.
 *   query [batch, 1000, 4, 128]
 *   key   [batch, 1000, 2, 128]
 *   value [batch, 1000, 2, 128]
 *   out   [batch, 1000, 4, 128]
 *   lse   [batch, 1000, 4]
 * The batch is at most 520093. out and lse are contiguous.
 *
 *   query: bfloat16, rank 4
 *   key: bfloat16, rank 4
 *   value: bfloat16, rank 4
 *   out: bfloat16, rank 4
 *   lse: float32, rank 3, or null data
 */
NineToothedResult launch_causal(
    NineToothedStream /* stream */,
    NineToothedTensor /* query */,
    NineToothedTensor /* key */,
    NineToothedTensor /* value */,
    NineToothedTensor /* out */,
    NineToothedTensor /* lse */);

#ifdef __cplusplus
}
#endif

#endif
