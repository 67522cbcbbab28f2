"""Measures the time that JAX spends compiling."""

import functools
import math

import jax


class CompileTimer:
    """Measures the time spent tracing, lowering, and compiling or loading programs since its creation."""

    def __init__(self) -> None:
        self._spans: list[tuple[float, float, str]] = []  # Several threads append to it.
        jax.monitoring.register_event_time_span_listener(self._record_span)

    @property
    def program_count(self) -> int:
        """The number of programs that were compiled or loaded from the persistent cache."""
        return sum(event.endswith("backend_compile_duration") for _, _, event in self._spans)

    @property
    def seconds(self) -> float:
        """The length of the union of the spans: traces nest, and programs compile concurrently."""
        total_seconds = 0.0
        covered_until = -math.inf
        for start_time, end_time, _ in sorted(self._spans):
            total_seconds += max(0.0, end_time - max(start_time, covered_until))
            covered_until = max(covered_until, end_time)
        return total_seconds

    def _record_span(self, event: str, start_time: float, end_time: float, **_: str | int) -> None:
        if event.startswith("/jax/core/compile/"):
            self._spans.append((start_time, end_time, event))


@functools.cache
def get_compile_timer() -> CompileTimer:
    """Returns the shared timer, which starts at the first call."""
    return CompileTimer()
