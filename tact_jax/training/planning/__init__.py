"""Estimates of the memory, disk space and time that a run needs, from the configs alone."""
