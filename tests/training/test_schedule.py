import pytest

from tact_jax.training.config import TrainConfig
from tact_jax.training.schedule import BatchSampler, Stopping, TrainProgress
from tact_jax.training.update import UpdateConfig


def test_each_pass_is_a_new_permutation():
    batches = [BatchSampler(range(10), 4, seed=1).get_batch(batch_index) for batch_index in range(6)]
    dialogue_indices, items = zip(*(pair for batch in batches for pair in batch), strict=True)
    assert list(map(len, batches)) == [4, 4, 2] * 2
    assert dialogue_indices == tuple(range(20))
    assert sorted(items[:10]) == sorted(items[10:]) == list(range(10))
    assert items[:10] != items[10:]
    assert BatchSampler(range(10), 4, seed=2).get_batch(0) != batches[0]


@pytest.mark.parametrize(
    ("stopping", "expected"),
    [
        (Stopping(), "passes"),
        (Stopping(passes=2), None),
        (Stopping(target_nodes=31), None),
        (Stopping(target_nodes=30), "target_nodes"),
        (Stopping(passes=None, default_updates=2), "max_updates"),
        (Stopping(passes=None, default_updates=2, max_batches=4), None),
        (Stopping(passes=None, max_idle_batches=1), "max_idle_batches"),
    ],
)
def test_stop_reason(stopping, expected):
    progress = TrainProgress(batches=3, updates=2, admitted=30, idle_batches=1)
    assert stopping.get_reason(progress, batches_per_pass=3) == expected


def test_run_stops_when_the_learning_rate_has_decayed():
    stopping = Stopping(passes=None, max_batches=100)
    config = TrainConfig(student="s", teacher="t", stopping=stopping, update=UpdateConfig(cosine_passes=3))
    assert config.get_stop_reason(TrainProgress(batches=11), batches_per_pass=4) is None
    assert config.get_stop_reason(TrainProgress(batches=12), batches_per_pass=4) == "cosine_passes"
    assert config.estimate_batch_count(TrainProgress(), batches_per_pass=4) == 12
