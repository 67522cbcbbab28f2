"""Measures the process's peak memory, and releases its free memory."""

import ctypes
import resource
import sys

import jax


def get_peak_memory_bytes() -> int:
    """Returns the peak since the process started: of its fullest accelerator, or else its resident memory."""
    if jax.default_backend() != "cpu":
        return int(max(device.memory_stats()["peak_bytes_in_use"] for device in jax.local_devices()))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def release_free_memory() -> None:
    """Returns glibc's free heap to the operating system. Larger arrays are mapped separately, and cannot reuse it."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
