"""Runs `tact serve`'s server on a thread, on a loopback port."""

import concurrent.futures
import contextlib
import threading

from tact_jax.inference.server.server import Server, bind_socket, get_base_url
from tact_jax.inference.server.service import ServerConfig


@contextlib.contextmanager
def run_server(local_model, port=0, **settings):
    """Yields the base URL, which ends in /v1. The server takes over `local_model`, so nothing else may use it.

    `settings` are fields of ServerConfig. To restart a server, pass the same model and port again.
    """
    config = ServerConfig(**{"served_model_name": "tiny", "revision": "tiny-revision"} | settings)
    server = Server(local_model, config)
    is_ready = threading.Event()
    with bind_socket("127.0.0.1", port, False) as listener, concurrent.futures.ThreadPoolExecutor(1) as executor:
        future = executor.submit(server.run, listener, is_ready.set)
        future.add_done_callback(lambda _: is_ready.set())
        try:
            is_ready.wait()
            yield get_base_url(listener)
        finally:
            server.request_shutdown()
            future.result()
