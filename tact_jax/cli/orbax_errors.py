"""Suppresses the tracebacks that Orbax prints after a checkpoint error has already been reported."""

import functools
import logging
import sys


@functools.cache
def suppress_orbax_teardown_errors() -> None:
    """Installs process-wide filters. Orbax closes its event loop at the first error, while other transfers run."""
    previous_hook = sys.unraisablehook

    def report_unraisable(event: "sys.UnraisableHookArgs") -> None:
        if str(event.exc_value) != "Event loop is closed":
            previous_hook(event)

    sys.unraisablehook = report_unraisable
    # asyncio logs the other failed transfers as "Task exception was never retrieved". Their messages name the
    # temporary directory of runs/checkpoints.py.
    logging.getLogger("asyncio").addFilter(lambda record: "/tact-checkpoint-" not in str(record.exc_info))
