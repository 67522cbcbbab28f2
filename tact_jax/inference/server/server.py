"""Binds the socket, and runs the application and the engine's thread until shutdown."""

import asyncio
import ipaddress
import socket
from collections.abc import Callable

import uvicorn

from tact_jax.errors import UserError
from tact_jax.inference.local_model import LocalModel
from tact_jax.inference.server.app import create_app
from tact_jax.inference.server.service import CompletionService, ServerConfig

_KEEP_ALIVE_SECONDS = 75  # Longer than clients keep an idle connection, so that they never reuse one as it closes.


def bind_socket(host: str, port: int, has_api_key: bool) -> socket.socket:
    """Returns a bound socket, which refuses connections until a server runs on it. Port 0 selects a free port.

    Raises UserError if the address is unavailable, or if it is not a loopback address and there is no API key.
    """
    if not 0 <= port < 2**16:
        raise UserError(f"--port must be between 0 and 65535, not {port}.")
    try:
        family, socket_type, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot resolve --host={host}: {error}") from None
    if not has_api_key and not ipaddress.ip_address(address[0]).is_loopback:
        raise UserError(
            f"--host={host} is not a loopback address, so the server needs an API key. "
            "Put one in an environment variable, and pass its name as --api_key_env=VARIABLE."
        )
    listener = socket.socket(family, socket_type, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # Allows an immediate restart.
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise UserError(f"Cannot listen on {host}, port {port}: {error.strerror}. Change --host or --port.") from None
    return listener


def get_base_url(listener: socket.socket) -> str:
    """Returns the `base_url` for an OpenAI client."""
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if listener.family == socket.AF_INET6 else f"http://{host}:{port}/v1"


class Server:
    """Serves one model. Creating it takes over the model's engine and compiles all its programs."""

    def __init__(self, model: LocalModel, config: ServerConfig) -> None:
        self.service = CompletionService(model, config)
        uvicorn_config = uvicorn.Config(
            create_app(self.service),
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=config.shutdown_timeout,
        )
        self._uvicorn = uvicorn.Server(uvicorn_config)

    def run(self, listener: socket.socket, on_ready: Callable[[], None]) -> None:
        """Serves until `request_shutdown` is called or, on the main thread, until SIGTERM or SIGINT arrives.

        It then closes `listener`, and waits up to `shutdown_timeout` for the unfinished requests. After that,
        uvicorn passes the signal to its previous handler. If a step of the engine failed, its exception is raised.
        """
        listener.listen()
        asyncio.run(self._serve_requests(listener, on_ready))
        if self.service.engine.failure is not None:
            raise self.service.engine.failure

    def request_shutdown(self) -> None:
        """Starts the shutdown. It is safe to call from any thread."""
        self._uvicorn.should_exit = True

    async def _serve_requests(self, listener: socket.socket, on_ready: Callable[[], None]) -> None:
        with self.service.engine.run_thread(on_failure=self.request_shutdown):
            on_ready()
            await self._uvicorn.serve([listener])
