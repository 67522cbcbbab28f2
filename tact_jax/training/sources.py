"""Data sources: what a run iterates over, and how one item becomes nodes to train on."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tact_jax.data.conversations import Conversation, compute_conversations_hash, load_conversations
from tact_jax.data.sources import load_scenarios, reject_evaluation_scenarios
from tact_jax.dialogue.context import ModelCall, Policy, RolloutContext
from tact_jax.dialogue.environment import Dialogue
from tact_jax.dialogue.prompts import Prompts
from tact_jax.dialogue.rollout import Trajectory
from tact_jax.dialogue.scenario import B, Scenario, compute_scenarios_hash
from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.errors import UserError
from tact_jax.language_model import LanguageModel, Prompt
from tact_jax.method.collect import Node, collect_demonstration_nodes, collect_student_nodes
from tact_jax.method.settings import Method
from tact_jax.training.losses import NAMED_LOSSES, CrossEntropyLoss, Loss, PreferenceLoss
from tact_jax.training.recorded import build_conversation_nodes
from tact_jax.utils.hashing import hash_json

if TYPE_CHECKING:
    from tact_jax.training.config import TrainConfig

# The values of `model` in call records.
STUDENT = "student"
TEACHER = "teacher"
PARTNER = "partner"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Collector:
    """What a data source can use to collect nodes. The models are None unless `DataSource.generates_rollouts`."""

    config: TrainConfig
    prompts: Prompts
    tokenizer: ChatTokenizer  # The student's.
    student: LanguageModel | None = None
    teacher: LanguageModel | None = None
    partner: LanguageModel | None = None  # Only with `TrainConfig.partner`.
    record: Callable[[ModelCall], None] = lambda call: None

    @property
    def teacher_policy(self) -> Policy:
        assert self.teacher is not None
        return Policy(TEACHER, self.teacher, self.config.constrain_json)

    def make_context(self, dialogue_index: int = 0) -> RolloutContext:
        """Returns the context of one dialogue, with the student in seat A, and in seat B unless there is a partner."""
        assert self.student is not None
        student = Policy(STUDENT, self.student, self.config.constrain_json)
        partner = student if self.partner is None else Policy(PARTNER, self.partner, self.config.constrain_json)
        return RolloutContext(
            seats=(student, partner),
            prompts=self.prompts,
            rules=self.config.rules,
            sampling=self.config.sampling,
            seed=self.config.seed,
            record_call=self.record,
            dialogue=dialogue_index,
        )


@dataclasses.dataclass(frozen=True)
class DataSource:
    """Base class of the data sources. A subclass is a frozen dataclass whose fields are JSON values.

    It must implement `load_items` and `collect_nodes`, and both must be deterministic: resume and audit repeat them.
    """

    generates_rollouts: ClassVar[bool] = False  # Its items are scenarios, which the models play.
    is_on_policy: ClassVar[bool] = False  # The current student samples the actions, and the teacher scores them.

    def load_items(self, config: TrainConfig) -> list[Any]:
        """Returns the items of one pass. Each counts as one dialogue of a batch."""
        raise NotImplementedError

    async def collect_nodes(
        self, collector: Collector, dialogue_index: int, item: Any
    ) -> tuple[Trajectory | None, list[Node]]:
        """Returns the dialogue that was played, if any, and its nodes. The update uses the admitted ones."""
        raise NotImplementedError

    def compute_items_hash(self, items: Sequence[Any]) -> str:
        """A run resumes only if this is unchanged. The default requires items that are JSON values."""
        return hash_json(items)

    def get_loss(self, method: Method) -> Loss:
        """Returns the loss to use unless `Method.loss` is a `Loss`."""
        return CrossEntropyLoss()

    def validate_config(self, config: TrainConfig) -> None:
        """Raises UserError for settings that this source cannot serve. Reads no file."""

    def validate_items(self, config: TrainConfig, items: Sequence[Any]) -> None:
        """Raises UserError for items that must not be trained on."""

    def build_sample_prompts(self, config: TrainConfig, prompts: Prompts, item: Any) -> list[Prompt]:
        """Returns one prompt of each kind, so that a template error is raised before any weights load."""
        return []


@dataclasses.dataclass(frozen=True)
class RolloutSource(DataSource):
    """Base class of the sources that play `TrainConfig.scenarios`."""

    generates_rollouts = True

    def load_items(self, config: TrainConfig) -> list[Scenario]:
        return load_scenarios(config.scenarios, config.columns)

    def compute_items_hash(self, items: Sequence[Scenario]) -> str:
        return compute_scenarios_hash(items)

    def validate_config(self, config: TrainConfig) -> None:
        if config.conversations:
            raise UserError(f"Method.source = {config.method.source!r} takes no TrainConfig.conversations.")

    def validate_items(self, config: TrainConfig, items: Sequence[Scenario]) -> None:
        if not config.allow_evaluation_scenarios:
            reject_evaluation_scenarios(list(items), config.scenarios, config.development.panel, config.columns)

    def build_sample_prompts(self, config: TrainConfig, prompts: Prompts, item: Scenario) -> list[Prompt]:
        names = [specialist.name for specialist in config.specialists]
        return prompts.build_sample_prompts(Dialogue.start(item, config.rules), names, config.method.instruction)


@dataclasses.dataclass(frozen=True)
class StudentRollouts(RolloutSource):
    """TACT and on-policy distillation: the student plays, and the teacher scores its actions."""

    is_on_policy = True

    async def collect_nodes(
        self, collector: Collector, dialogue_index: int, item: Scenario
    ) -> tuple[Trajectory, list[Node]]:
        config = collector.config
        context = collector.make_context(dialogue_index)
        return await collect_student_nodes(
            context, collector.teacher_policy, config.method, item, config.score_all_branches
        )

    def get_loss(self, method: Method) -> Loss:
        return NAMED_LOSSES[method.loss](method)


@dataclasses.dataclass(frozen=True)
class TeacherRollouts(RolloutSource):
    """Teacher SFT: the teacher plays A against the initial student, or against the partner."""

    async def collect_nodes(
        self, collector: Collector, dialogue_index: int, item: Scenario
    ) -> tuple[Trajectory, list[Node]]:
        context = collector.make_context(dialogue_index)
        context = dataclasses.replace(context, seats=(collector.teacher_policy, context.seats[B]))
        return await collect_demonstration_nodes(context, item)


@dataclasses.dataclass(frozen=True)
class Demonstrations(DataSource):
    """SFT on the agent's messages in `TrainConfig.conversations`."""

    is_paired: ClassVar[bool] = False

    def load_items(self, config: TrainConfig) -> list[tuple[Conversation, ...]]:
        assert config.conversations
        return load_conversations(config.conversations, paired=self.is_paired)

    async def collect_nodes(
        self, collector: Collector, dialogue_index: int, item: tuple[Conversation, ...]
    ) -> tuple[None, list[Node]]:
        return None, build_conversation_nodes(dialogue_index, item, collector.tokenizer, collector.config.max_context)

    def compute_items_hash(self, items: Sequence[tuple[Conversation, ...]]) -> str:
        return compute_conversations_hash(items)

    def validate_config(self, config: TrainConfig) -> None:
        if not config.conversations:
            raise UserError(f"Method.source = {config.method.source!r} needs TrainConfig.conversations.")


@dataclasses.dataclass(frozen=True)
class Preferences(Demonstrations):
    """SDPO on the pairs of a chosen and a rejected conversation in `TrainConfig.conversations`."""

    is_paired = True

    def get_loss(self, method: Method) -> Loss:
        return PreferenceLoss(method.preference_beta)

    def validate_config(self, config: TrainConfig) -> None:
        super().validate_config(config)
        if config.update.minibatches > 1 or config.update.actions_per_step:
            raise UserError(
                "UpdateConfig.minibatches and .actions_per_step would split a preference pair across optimizer "
                "steps. Remove them, and lower DIALOGUES_PER_BATCH for smaller steps."
            )


# The names that `Method.source` accepts in place of a `DataSource`.
NAMED_SOURCES: dict[str, DataSource] = {
    "student": StudentRollouts(),
    "teacher": TeacherRollouts(),
    "demonstrations": Demonstrations(),
    "preferences": Preferences(),
}
