"""The rasterizer for a CPU, where each thread draws whole envs."""
