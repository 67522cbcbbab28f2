"""The models and settings that the benchmarks share."""

import dataclasses
import shutil
from pathlib import Path

import jax

from benchmarks import scripted, synthetic
from tact_jax.dialogue.environment import Rules
from tact_jax.dialogue.prompts import Templates
from tact_jax.dialogue.templating import BUILTIN_TEMPLATES
from tact_jax.language_model import Sampling
from tact_jax.model.checkpoint import Checkpoint
from tact_jax.training.config import TrainConfig
from tact_jax.training.inputs import Inputs
from tact_jax.training.trainer import Trainer

SMOLLM2 = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
PAIRS = ("smollm2", "qwen3.5")
_PROMPT_SUFFIX = " ".join(
    ["Before you answer, weigh what you know, what you want and what your partner has told you, and keep to it."] * 10
)


def get_model_pair(pair: str, directory: Path) -> tuple[str, str]:
    """Returns the student's and teacher's names. Writes the Qwen3.5 pair, with random weights, into `directory`."""
    if pair == "smollm2":
        return SMOLLM2
    for seed, size in enumerate(("100M", "300M")):
        config = synthetic.write_config(directory / size, synthetic.make_qwen35_config(size, 49152))
        synthetic.write_weights(directory / size, config, synthetic.make_random_tensors(config, seed))
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(Checkpoint.from_name(SMOLLM2[0]).directory / name, directory / size)
    return str(directory / "100M"), str(directory / "300M")


def with_long_tail(templates: Templates, directory: Path) -> Templates:
    """Puts 250 tokens after the history (SOTOPIA has about 230), in every prompt."""
    view = BUILTIN_TEMPLATES["view"]
    (directory / "view.jinja").write_text(f"{view.read_text()}\n{_PROMPT_SUFFIX}")
    return dataclasses.replace(templates, view=str(directory / "view.jinja"))


def make_batch_config(names: tuple[str, str], max_turns: int, is_scripted: bool) -> TrainConfig:
    """Allows only `speak`, so that dialogues reach `max_turns`. Every branch is scored, as in the paper."""
    return TrainConfig(
        student=names[0],
        teacher=names[1],
        constrain_json=not is_scripted,
        score_all_branches=True,
        rules=Rules(max_turns=max_turns, action_types=("speak",)),
        sampling=Sampling(temperature=0.7, max_tokens=128),
    )


def build_trainer(config: TrainConfig, is_scripted: bool) -> tuple[Trainer, Inputs]:
    """Loads the models of `config`. With `is_scripted`, their outputs are replaced: see `scripted`."""
    inputs = Inputs.from_config(config)
    trainer = Trainer.from_inputs(inputs)
    if is_scripted:
        scripted.install_scripted_models(trainer)
    return trainer, inputs


def print_table(columns: dict[str, dict[str, float]]) -> None:
    """Prints each column's seconds by stage, as Markdown."""
    print(f"\n| Stage | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    for stage in next(iter(columns.values())):
        print(f"| {stage} | {' | '.join(f'{column[stage]:.1f}' for column in columns.values())} |")
    print(f"\nJAX {jax.__version__} on {jax.devices()[0].device_kind}", flush=True)
