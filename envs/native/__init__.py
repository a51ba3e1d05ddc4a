"""Our own engine: runs a task on MuJoCo, and draws it with our rasterizer."""
