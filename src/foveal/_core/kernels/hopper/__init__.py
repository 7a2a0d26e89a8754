"""Gluon kernels for sm_90, in float16 and bfloat16: TMA boxes, wgmma and warp specialisation."""
