"""The fixture of an evaluation that is ready to be judged, and a reader of its reasons."""

import pytest

from tact_jax.evaluation.evaluate import evaluate
from tact_jax.evaluation.store import merge_reasons
from tests.support import servers
from tests.support.servers import make_remote_config


@pytest.fixture
def played(api, tmp_path):
    """Three dialogues between two mock endpoints."""
    api.answer = lambda request: servers.make_speech(servers.SPEECH)
    evaluation = evaluate(make_remote_config(api, max_cases=3), tmp_path / "played")
    api.requests.clear()
    return evaluation


def read_reasons(evaluation, judge_key):
    ratings = evaluation.read_ratings(judge_key)
    return merge_reasons(ratings, evaluation.get_rubric(judge_key), evaluation.read_dialogues())
