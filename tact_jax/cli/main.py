"""Parses the command line, and turns the errors that a user can fix into one message."""

import argparse
import atexit
import contextlib
import gc
import io
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from tact_jax import __version__
from tact_jax.cli import (
    audit,
    chat,
    compare,
    data,
    diagnose,
    evaluate,
    export,
    judge,
    plan,
    report,
    reproduce,
    serve,
    train,
)
from tact_jax.cli.compilation_cache import enable_compilation_cache
from tact_jax.cli.failures import classify_failure
from tact_jax.cli.orbax_errors import suppress_orbax_teardown_errors
from tact_jax.cli.sigterm import handle_sigterm
from tact_jax.cli.streams import EscapingLogRecord, EscapingStream, escape_lines
from tact_jax.utils import hosts

COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (train, compare, serve, export, chat, evaluate, judge, report, audit, diagnose, plan, data, reproduce)
}
_DISTRIBUTED_COMMANDS = (train, compare, evaluate, judge, audit, diagnose, reproduce)
_MODEL_COMMANDS = (*_DISTRIBUTED_COMMANDS, chat, serve)
_GC_THRESHOLD = 100_000  # Imports, tracing and table readers allocate many long-lived objects.
_SHUTDOWN_TIMEOUT_SECONDS = 30.0  # Below the 45 s after which JAX's shutdown barrier aborts the process.


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(escape_lines(message))


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status. With no `arguments` it reads sys.argv, and may end the process itself."""
    parser = _ArgumentParser(prog="tact", description="Train a language agent to reach its goals in fewer words.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        command_parser = commands.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            epilog=f"example:\n  {module.EXAMPLE}",
            formatter_class=argparse.RawDescriptionHelpFormatter,  # An example stays on one line, to be copied.
        )
        module.add_arguments(command_parser)
    options = parser.parse_args(arguments)
    command = COMMANDS[options.command]
    _configure_process(command)
    if command is report and arguments is None:
        # Skips the interpreter's last collections. After other commands, Triton would report its objects as leaked.
        atexit.register(gc.freeze)
    is_distributed = command in _DISTRIBUTED_COMMANDS and (
        os.environ.get("TACT_DISTRIBUTED") == "1" or bool(os.environ.get("TACT_COORDINATOR"))
    )
    try:
        return _run_command(command, options, is_distributed)
    except BrokenPipeError:  # The reader of stdout has exited, as in `tact report RUN | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes stdout again at exit.
        return 128 + signal.SIGPIPE
    except (Exception, KeyboardInterrupt) as error:
        failure = classify_failure(error, is_distributed)
        if hosts.process_group is not None:  # If only this host failed, the others never reach the shutdown barrier.
            timer = threading.Timer(_SHUTDOWN_TIMEOUT_SECONDS, os._exit, [failure.status if failure else 1])
            timer.daemon = True
            timer.start()
        if not failure:
            raise
        print(escape_lines(failure.message), file=sys.stderr, flush=True)
        # A normal exit would wait for the lost host, or join threads that are blocked in a request.
        if failure.host_lost or (
            isinstance(error, KeyboardInterrupt) and arguments is None and hosts.process_group is None
        ):
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            os._exit(failure.status)
        return failure.status


def _configure_process(command: ModuleType) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may not encode a model's output.
    sys.excepthook = lambda *error: sys.stderr.write(escape_lines("".join(traceback.format_exception(*error))))
    suppress_orbax_teardown_errors()
    gc.set_threshold(_GC_THRESHOLD)
    logging.setLogRecordFactory(EscapingLogRecord)
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs a traceback for each error that it raises.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # Suppresses the warning that torch is absent.
    # After `os._exit`, multiprocessing's tracker process frees the semaphores of tensorboardX's queue, and warns.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(hosts.GPU_MEMORY_FRACTION))
    if command in (report, export):  # A training run may hold the accelerators.
        os.environ.setdefault("JAX_PLATFORMS", "cpu")


def _run_command(command: ModuleType, options: argparse.Namespace, is_distributed: bool) -> int:
    if is_distributed:
        from tact_jax import distributed

        distributed.join_from_environment()  # It installs JAX's SIGTERM handler, which `handle_sigterm` replaces.
    if command in _MODEL_COMMANDS:
        enable_compilation_cache()
    stdout = EscapingStream(sys.stdout if hosts.is_leader() else io.StringIO())
    with handle_sigterm(), contextlib.redirect_stdout(stdout):
        status = int(command.run(options))
        hosts.broadcast_from_leader(None)  # A barrier: the other hosts wait for the leader's writes.
        stdout.flush()
        return status
