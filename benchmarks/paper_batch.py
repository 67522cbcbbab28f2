"""A paper-sized batch with random weights and scripted outputs: 16 dialogues of 14 turns, with long prompts."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from benchmarks import scripted, synthetic, workloads
from tact_jax.data.sources import load_scenarios
from tact_jax.dialogue.prompts import Templates
from tact_jax.dialogue.scenario import Scenario
from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.inference.model_pool import ModelPool
from tact_jax.model.config import ModelConfig
from tact_jax.model.weights import Model
from tact_jax.training.planning.machines import Machine
from tact_jax.training.planning.plan import make_plan
from tact_jax.training.schedule import BatchSampler
from tact_jax.training.trainer import Trainer


@dataclasses.dataclass(frozen=True)
class PaperBatch:
    """The workload. It writes its configs, tokenizer and templates into `directory`."""

    directory: Path
    teacher_int8: bool = False
    tiny: bool = False  # Tiny models and 2 dialogues of 4 turns, to try a command on a CPU.

    def write_configs(self) -> tuple[ModelConfig, ModelConfig]:
        """Writes config.json into the subdirectories `student` and `teacher`."""
        sizes = {"student": "tiny", "teacher": "tiny"} if self.tiny else {"student": "4B", "teacher": "27B"}
        vocab_size = 4096 if self.tiny else 248_320
        student, teacher = (
            synthetic.write_config(self.directory / role, synthetic.make_qwen35_config(size, vocab_size))
            for role, size in sizes.items()
        )
        return student, teacher

    def build_trainer(self, make_model: Callable[[ModelConfig, bool], Model], machine: Machine) -> Trainer:
        """`make_model` takes a config, and whether its weights are int8."""
        student, teacher = self.write_configs()
        synthetic.write_tokenizer(self.directory / "student", 4000 if self.tiny else 248_077)
        names = (str(self.directory / "student"), str(self.directory / "teacher"))
        templates = Templates(specialist_user="paper_specialist_user", goal_user="paper_goal_user")
        config = dataclasses.replace(
            workloads.make_batch_config(names, 4 if self.tiny else 14, is_scripted=True),
            teacher_int8=self.teacher_int8,
            templates=workloads.with_long_tail(templates, self.directory),
        )
        student_model = make_model(student, False)
        teacher_model = make_model(teacher, self.teacher_int8)
        plan = make_plan(config, student_model.config, teacher_model.config, machine, student_model.mesh)
        tokenizer = ChatTokenizer(self.directory / "student")
        trainer = Trainer(config, plan, ModelPool(config.hardware), student_model, teacher_model, tokenizer)
        scripted.install_scripted_models(trainer)
        return trainer

    def list_scenarios(self, batch_index: int = 0) -> list[tuple[int, Scenario]]:
        """Returns the `items` argument of `Trainer.run_batch`."""
        return BatchSampler(load_scenarios("builtin"), 2 if self.tiny else 16, 0).get_batch(batch_index)
