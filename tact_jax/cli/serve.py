"""Serve an agent or a model through the OpenAI API."""

import argparse
import contextlib
import os
import signal

from tact_jax.cli import arguments
from tact_jax.errors import Terminated, UserError

EXAMPLE = "tact serve runs/support --served_model_name=support --port=8000"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `tact serve`."""
    parser.add_argument("agent", metavar="AGENT", help="a run directory, an export, a PEFT adapter or a model")
    arguments.add_step_argument(parser)
    parser.add_argument("--base", metavar="NAME_OR_DIR", help="the base model of a run or an adapter, if it has moved")
    host_help = "any address but a loopback one needs --api_key_env; default: %(default)s"
    parser.add_argument("--host", default="127.0.0.1", help=host_help)
    parser.add_argument("--port", type=int, default=8000, help="0 selects a free port; default: %(default)s")
    parser.add_argument("--served_model_name", metavar="NAME", help="the `model` of requests; default: AGENT")
    key_help = "the environment variable with the key that clients must send"
    parser.add_argument("--api_key_env", metavar="VARIABLE", help=key_help)
    limit_help = "running and queued requests, beyond which the status is 429; default: %(default)s"
    parser.add_argument("--max_requests", type=int, default=256, metavar="N", help=limit_help)
    timeout_help = "how long SIGTERM waits for unfinished requests; default: %(default)s"
    parser.add_argument("--shutdown_timeout", type=int, default=30, metavar="SECONDS", help=timeout_help)
    arguments.add_gin_arguments(parser)


def run(options: argparse.Namespace) -> int:
    """Serves until SIGTERM or SIGINT, and returns 0 once the unfinished requests have drained."""
    for name, minimum in (("max_requests", 1), ("shutdown_timeout", 0)):
        if getattr(options, name) < minimum:
            raise UserError(f"--{name} must be at least {minimum}, not {getattr(options, name)}.")
    api_key = _read_api_key(options.api_key_env)

    from tact_jax.cli import gin_config
    from tact_jax.inference.endpoint import Endpoint
    from tact_jax.inference.model_pool import ModelPool
    from tact_jax.inference.model_spec import find_model
    from tact_jax.inference.server.server import Server, bind_socket, get_base_url
    from tact_jax.inference.server.service import ServerConfig
    from tact_jax.utils.hashing import hash_json

    with bind_socket(options.host, options.port, has_api_key=api_key is not None) as listener:
        agent_config = gin_config.read_eval_config(
            options.gin_file, options.gin_bindings, options.agent, step=options.step, base=options.base
        )
        agent = find_model(agent_config.agent, agent_config.step, agent_config.base)
        if isinstance(agent, Endpoint):
            raise UserError(f"{agent.model} is an endpoint. AGENT must be a run, an export, an adapter or a model.")
        config = ServerConfig(
            served_model_name=options.served_model_name or options.agent,
            revision=hash_json(agent.identity),
            api_key=api_key,
            sampling=agent_config.sampling,
            max_requests=options.max_requests,
            shutdown_timeout=options.shutdown_timeout,
        )
        print(f"Loading and compiling {options.agent}.", flush=True)
        server = Server(ModelPool(agent_config.hardware).acquire_local(agent), config)
        ready_message = f"Serving {config.served_model_name} at {get_base_url(listener)}"
        # Disables the deadline of `handle_sigterm`, which --shutdown_timeout replaces.
        signal.set_wakeup_fd(-1)
        with contextlib.suppress(Terminated, KeyboardInterrupt):
            server.run(listener, on_ready=lambda: print(ready_message, flush=True))
    return 0


def _read_api_key(variable: str | None) -> str | None:
    if variable is None:
        return None
    api_key = os.environ.get(variable, "").strip()
    if not api_key or not api_key.isascii():
        # The argument is not repeated, in case it is the key itself.
        raise UserError("--api_key_env must be the name of an environment variable that holds an ASCII API key.")
    return api_key
