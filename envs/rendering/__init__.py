"""Cameras, and the batch rasterizer that draws them. Only `rasterizer` and `kernels` import Warp, which is slow."""
