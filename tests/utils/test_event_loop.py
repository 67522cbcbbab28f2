import pytest

from tact_jax.utils import event_loop


class DoublingBackend:
    def __init__(self):
        self.waiting = []
        self.batches = []

    @property
    def has_unfinished_requests(self):
        return bool(self.waiting)

    def add_request(self, number):
        future = event_loop.Future()
        self.waiting.append((number, future))
        return future

    def step(self):
        self.batches.append([number for number, _ in self.waiting])
        for number, future in self.waiting:
            future.set_result(2 * number)
        self.waiting = []


@pytest.mark.parametrize(("limit", "expected"), [(None, [[1, 2, 3], [2, 4, 6]]), (2, [[1, 2], [2, 4], [3], [6]])])
def test_blocked_tasks_are_batched_up_to_limit(limit, expected):
    backend = DoublingBackend()

    async def compute_quadruple(number):
        return await backend.add_request(await backend.add_request(number))

    assert event_loop.run(event_loop.gather(map(compute_quadruple, [1, 2, 3]), limit), [backend]) == [4, 8, 12]
    assert backend.batches == expected


def test_awaiting_unlisted_backend_raises():
    with pytest.raises(RuntimeError, match="Deadlock"):
        event_loop.run(DoublingBackend().add_request(1), [DoublingBackend()])


def test_exception_closes_suspended_tasks():
    backend = DoublingBackend()
    closed = []

    async def run_task(number):
        try:
            await backend.add_request(number)
            raise ValueError(number)
        finally:
            closed.append(number)

    with pytest.raises(ValueError, match="1"):
        event_loop.run(event_loop.gather(map(run_task, [1, 2, 3])), [backend])
    assert closed == [1, 2, 3]
