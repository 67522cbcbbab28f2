import jax

from tact_jax.utils.compilation import CompileTimer


def test_nested_and_concurrent_spans_count_once(monkeypatch):
    listeners = []
    monkeypatch.setattr(jax.monitoring, "register_event_time_span_listener", listeners.append)
    timer = CompileTimer()
    (record_span,) = listeners
    for start_time, end_time in [(10, 11), (3, 6), (1, 2), (0, 4)]:
        record_span("/jax/core/compile/backend_compile_duration", start_time, end_time)
    record_span("/jax/core/compile/jaxpr_trace_duration", 5, 7)
    record_span("/jax/other", 20, 30)
    assert timer.seconds == 7 + 1
    assert timer.program_count == 4
