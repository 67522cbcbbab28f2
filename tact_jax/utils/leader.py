"""A decorator that turns I/O into a collective.

A call site does not show that it blocks on the other hosts. So import-linter lets only the run writer, the evaluation
store and the request executor import this module.
"""

import functools
from collections.abc import Callable
from typing import cast

from tact_jax.errors import RetryableError, is_transient, summarize_error
from tact_jax.utils import hosts


def run_on_leader_and_broadcast[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Returns a collective that runs `function` on the leader, and returns its result or raises its error on all hosts.

    Collectives that `function` calls are local calls.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if hosts.get_active_process_group() is None:
            return function(*args, **kwargs)
        result: T | None = None
        error: Exception | None = None
        if hosts.is_leader():
            try:
                with hosts.suspend_collectives():
                    result = function(*args, **kwargs)
            except Exception as raised:
                # Pickling drops `__cause__`, and fails for some clients' errors. All hosts must exit with one status.
                error = RetryableError(summarize_error(raised)) if is_transient(raised) else raised
        result, error = hosts.broadcast_from_leader((result, error))
        if error is not None:
            raise error
        return cast(T, result)

    return wrapper
