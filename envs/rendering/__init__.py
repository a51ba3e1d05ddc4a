"""Cameras, and the batch rasterizer that draws them. Warp, which is slow to import, loads on first use."""
