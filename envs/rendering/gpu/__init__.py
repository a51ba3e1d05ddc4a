"""The rasterizer for a GPU, with a thread for each vertex, triangle and pixel."""
