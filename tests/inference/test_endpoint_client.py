import json
import threading

import pytest

from tact_jax.errors import RetryableError
from tact_jax.inference.endpoint_client import EndpointClient, RequestError
from tact_jax.inference.request_executor import RequestExecutor
from tact_jax.utils import event_loop
from tests.support.servers import RawResponse


@pytest.mark.parametrize(("ordered", "expected"), [(True, [0, 1, 2]), (False, [2, 1, 0])])
def test_ordered_executor_delivers_in_submission_order(api, ordered, expected):
    finished = [threading.Event() for _ in range(4)]
    finished[3].set()
    delivered = []

    def make_answer(request):  # Each response waits for the next one, so they arrive in reverse.
        assert finished[request["index"] + 1].wait(20)
        return RawResponse(str(request["index"]).encode())

    def parse_index(text):
        if ordered:
            finished[int(text)].set()
        return int(text)

    async def send_request(client, index):
        delivered.append(await client.post_json("/echo", {"index": index}, parse_index))
        finished[index].set()

    api.answer = make_answer
    with RequestExecutor(ordered) as executor:
        client = EndpointClient(api.make_endpoint(concurrency=3), executor)
        event_loop.run(event_loop.gather(send_request(client, index) for index in range(3)), [executor])
    assert delivered == expected


def test_fail_fast_sends_nothing_after_the_first_exhausted_request(api):
    async def send_request(client):
        with pytest.raises(RequestError):
            await client.post_json("/echo", {}, json.loads)

    api.answer = lambda request: (503, {})
    with pytest.raises(RetryableError, match="failed with status 503"), RequestExecutor(ordered=True) as executor:
        client = EndpointClient(api.make_endpoint(attempts=2), executor, fail_fast=True)
        event_loop.run(event_loop.gather(send_request(client) for _ in range(5)), [executor])
    assert len(api.requests) == 2
