"""Starts Warp quietly."""

import functools
import os
import sys
import tempfile

import warp as wp

_STDERR = 2


@functools.cache
def start_warp() -> None:
    """Start Warp without its banner, or its warning that a machine has no NVIDIA driver. Other messages get through."""
    if wp.config.log_level == wp.LOG_INFO:
        wp.config.log_level = wp.LOG_WARNING
    # The warning comes from native code, so only the file descriptor can catch it.
    with tempfile.TemporaryFile("w+", errors="replace") as captured:
        original = os.dup(_STDERR)
        os.dup2(captured.fileno(), _STDERR)
        try:
            wp.init()
        finally:
            os.dup2(original, _STDERR)
            os.close(original)
            captured.seek(0)
            sys.stderr.writelines(line for line in captured if "find or load the NVIDIA CUDA driver" not in line)
