"""The Warp functions that the CPU's rasterizer and the GPU's share."""
