"""A new data source is one file: this one."""

import dataclasses

import numpy as np
import pytest

import gin
from tact_jax.cli.main import main
from tact_jax.dialogue.records import NodeStatus
from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.errors import UserError
from tact_jax.method.collect import Node
from tact_jax.method.settings import Method
from tact_jax.runs.directory import RunDirectory
from tact_jax.training.config import TrainConfig
from tact_jax.training.recorded import encode_completion
from tact_jax.training.sources import DataSource
from tests.support import oracle


@gin.configurable
@dataclasses.dataclass(frozen=True)
class Doubling(DataSource):
    count: int = 6

    def load_items(self, config):
        return list(range(self.count))

    async def collect_nodes(self, collector, dialogue_index, item):
        messages = [{"role": "user", "content": f"What is twice {item}?"}]
        completion = encode_completion(collector.tokenizer, messages, str(2 * item))
        return None, [Node(dialogue_index, 0, completion, NodeStatus.ADMITTED)]


def test_source_is_trained_resumed_and_audited(models, tmp_path, capsys):
    command = ["train", f"--gin_file={models.write_gin_file()}", f"--run_dir={tmp_path}"]
    command += ["--gin_bindings=Method.source = @Doubling()"]
    assert main([*command, "--max_updates=1"]) == 0
    assert main([*command, "--max_updates=2"]) == 0

    run = RunDirectory(tmp_path)
    student = models.make_action_model(0)
    tokenizer = ChatTokenizer(student)
    answers = [tokenizer.decode(call["token_ids"][:-1]) for batch in (0, 1) for call in run.read_calls(batch)]
    assert sorted(map(int, answers)) == [0, 2, 4, 6, 8, 10]
    logprobs = [oracle.compute_logprobs(student, call["prompt_ids"], call["token_ids"]) for call in run.read_calls(0)]
    assert run.metrics()[0]["loss"] == pytest.approx(-np.concatenate(logprobs).mean(), rel=1e-3)
    assert main(["audit", str(tmp_path), "--sample=0"]) == 0
    assert main([*command, "--gin_bindings=Doubling.count = 7"]) == 2
    assert "method.source.count: was 6, is now 7" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": Method(source="students")}, "Method.source must be one of 'student', 'teacher'"),
        ({"method": Method(source="demonstrations")}, "needs TrainConfig.conversations"),
        ({"conversations": "chats.jsonl"}, "takes no TrainConfig.conversations"),
    ],
)
def test_invalid_source_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        TrainConfig(student="s", teacher="t", **settings)
