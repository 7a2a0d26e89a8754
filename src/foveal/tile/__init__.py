"""A language for kernels without pointer arithmetic: arrange tensors into tiles, then write what one program does."""

from . import aot, auto_tuner, debugging, generation, language, visualization
from ._make import build, jit, make
from ._symbol import Symbol, block_size
from ._tensor import Tensor, eval, subs

int8, int16, int32, int64 = "i8", "i16", "i32", "i64"
uint8, uint16, uint32, uint64 = "u8", "u16", "u32", "u64"
float16, bfloat16, float32, float64 = "fp16", "bf16", "fp32", "fp64"

__all__ = [
    "Symbol",
    "Tensor",
    "aot",
    "auto_tuner",
    "bfloat16",
    "block_size",
    "build",
    "debugging",
    "eval",
    "float16",
    "float32",
    "float64",
    "generation",
    "int8",
    "int16",
    "int32",
    "int64",
    "jit",
    "language",
    "make",
    "subs",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "visualization",
]
