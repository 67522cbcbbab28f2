"""A mock of vLLM 0.36's token-level API on loopback, computed by the NumPy reference decoder."""

import contextlib
import json

import transformers

from tact_jax.inference.endpoint import Endpoint
from tests.support import oracle
from tests.support.servers import serve_http


class MockVllm:
    """Serves the checkpoint in `directory` as "tiny". It samples greedily, and ignores `structured_outputs`.

    `intercept(path, request, response)` may edit the response in place, or return a status and a body to replace it.
    """

    def __init__(self, directory):
        self.directory = directory
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(directory).backend_tokenizer
        self.card = {"id": "tiny", "object": "model", "root": str(directory), "max_model_len": 8192}
        self.intercept = lambda path, request, response: None
        self.requests = []
        self.url = None

    def make_endpoint(self, **changes):
        return Endpoint(**{"base_url": self.url, "model": "tiny", "first_wait": 0.0} | changes)

    def handle_request(self, handler):
        request = json.loads(handler.rfile.read(int(handler.headers.get("Content-Length", 0))) or "{}")
        self.requests.append(request)
        match handler.path:
            case "/v1/models":
                response = {"object": "list", "data": [dict(self.card)]}
            case "/tokenize":
                response = {"tokens": self.tokenizer.encode(request["prompt"], add_special_tokens=False).ids}
            case "/detokenize":
                response = {"prompt": self.tokenizer.decode(request["tokens"], skip_special_tokens=False)}
            case "/v1/completions":
                response = {"choices": [self._make_choice(request)]}
            case _:
                return 404, b'{"detail": "Not Found"}', {}
        status, body = self.intercept(handler.path, request, response) or (200, json.dumps(response))
        return status, body.encode(), {}

    def _make_choice(self, request):
        prompt = request["prompt"]
        token_ids = []
        logprobs = []
        finish_reason = "length"
        while len(token_ids) < request["max_tokens"] and finish_reason == "length":
            rows = oracle.compute_log_distributions(self.directory, prompt + token_ids)
            token_ids.append(int(rows[-1].argmax()))
            logprobs.append(rows[-1].max())
            if token_ids[-1] in request.get("stop_token_ids", ()):
                finish_reason = "stop"
        entries = [
            {str(token): {"logprob": row[token], "rank": 1}} for token, row in zip(prompt[1:], rows, strict=False)
        ]
        return {
            "text": self.tokenizer.decode(token_ids),
            "finish_reason": finish_reason,
            "token_ids": token_ids if request.get("return_token_ids") else None,
            "logprobs": {"token_logprobs": logprobs} if "logprobs" in request else None,
            "prompt_logprobs": [None, *entries] if "prompt_logprobs" in request else None,
        }


@contextlib.contextmanager
def serve_mock_vllm(directory):
    server = MockVllm(directory)
    with serve_http(server.handle_request) as address:
        server.url = f"{address}/v1"
        yield server
