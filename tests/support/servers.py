"""Servers on loopback: a generic HTTP server, and a mock chat API with scripted answers."""

import contextlib
import dataclasses
import http.server
import json
import threading
from collections.abc import Iterable

from tact_jax.dialogue.environment import Rules
from tact_jax.evaluation.benchmarks.sotopia import DIMENSIONS
from tact_jax.evaluation.config import EvalConfig
from tact_jax.inference.endpoint import Endpoint

SPEECH = "I <3 tea & cake, and he did nothing"


@contextlib.contextmanager
def serve_http(respond):
    """`respond(handler)` returns a status, a body and headers. A body that is not bytes is an iterable of chunks."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, headers = respond(self)
            self.send_response(status)
            content_length = {"Content-Length": len(body)} if isinstance(body, bytes) else {}
            for name, value in (content_length | {"Content-Type": "application/json"} | headers).items():
                self.send_header(name, str(value))
            with contextlib.suppress(ConnectionError):  # The client may cancel the request.
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.writelines([body] if isinstance(body, bytes) else body)

        do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@dataclasses.dataclass
class RawResponse:
    body: bytes | Iterable[bytes]
    status: int = 200
    headers: dict = dataclasses.field(default_factory=dict)


class ChatApi:
    """`answer(request)` gives a text, a text and its finish reason, a status and an error, or a RawResponse."""

    def __init__(self):
        self.answer = lambda request: make_speech("Hello.")
        self.requests = []
        self.headers = []
        self.url = None

    def make_endpoint(self, **changes):
        return Endpoint(**{"base_url": self.url, "model": "mock", "first_wait": 0.0, "concurrency": 1} | changes)

    def handle_request(self, handler):
        request = json.loads(handler.rfile.read(int(handler.headers["Content-Length"])))
        self.requests.append(request)
        self.headers.append(str(handler.headers))
        answer = self.answer(request)
        if isinstance(answer, RawResponse):
            return answer.status, answer.body, answer.headers
        first, second = answer if isinstance(answer, tuple) else (answer, "stop")
        if isinstance(first, int):
            return first, json.dumps({"error": second}).encode(), {}
        return 200, make_completion(first, second, {"completion_tokens": len(first or "")}).body, {}


def make_completion(content, finish_reason="stop", usage=None):
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"role": "assistant", "content": content}}
    return RawResponse(json.dumps({"choices": [choice], "usage": usage}).encode())


@contextlib.contextmanager
def serve_chat_api():
    api = ChatApi()
    with serve_http(api.handle_request) as address:
        api.url = f"{address}/v1"
        yield api


def make_speech(text):
    return json.dumps({"action_type": "speak", "argument": text})


def make_scores(goal):
    return {name: ["Because.", 0] for name in DIMENSIONS} | {"goal": ["Because.", goal]}


def make_rating(goal, partner_goal=1):
    return json.dumps({"evaluations": {"agent_1": make_scores(goal), "agent_2": make_scores(partner_goal)}})


def make_remote_config(api, **changes):
    """Returns the config of one case of four turns, with the mock `api` in both seats."""
    settings = {
        "agent": api.make_endpoint(),
        "partner": api.make_endpoint(model="partner"),
        "max_cases": 1,
        "rules": Rules(max_turns=4),
    }
    return EvalConfig(**settings | changes)
