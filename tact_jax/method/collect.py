"""Steps 2 to 4 of a batch (Algorithm 1), written for one dialogue. The engines batch the model calls."""

import dataclasses
from typing import Self

from tact_jax.dialogue.context import ActionSample, Policy, RolloutContext
from tact_jax.dialogue.environment import Dialogue
from tact_jax.dialogue.records import ORIGINAL, NodeRecord, NodeSide, NodeStatus, PreferenceSide, Purpose
from tact_jax.dialogue.rollout import Trajectory, play_dialogue
from tact_jax.dialogue.scenario import A, Scenario
from tact_jax.language_model import Completion
from tact_jax.method.selection import Selection, select_reference
from tact_jax.method.settings import Method
from tact_jax.utils.event_loop import Future, start_task


@dataclasses.dataclass(frozen=True)
class Node:
    """A valid action of A. The update trains on the admitted nodes."""

    dialogue: int
    turn: int
    completion: Completion  # The action's token ids and its prompt.
    status: NodeStatus
    selection: Selection = Selection({})
    teacher_scores: Completion | None = None  # Of the same token ids.
    side: PreferenceSide | None = None
    loss_group: int | None = None

    @classmethod
    def from_sample(cls, sample: ActionSample) -> Self:
        """Returns an admitted node with no proposals and no teacher scores."""
        assert sample.call is not None
        return cls(
            dialogue=sample.call.origin.dialogue,
            turn=sample.call.origin.turn,
            completion=sample.call.completion,
            status=NodeStatus.ADMITTED,
            selection=Selection.from_original(sample),
        )

    @property
    def admitted(self) -> bool:
        return self.status == NodeStatus.ADMITTED

    def trains_action_type(self, method: Method) -> bool:
        """Whether the teacher supervises the tokens that name the action's type.

        An action that ends the dialogue is never admitted. So a teacher that is less certain of the type than the
        student lowers every admitted type and never `leave`, whose probability then rises without limit. A reference
        of the original's type is no evidence against that type, so its tokens are anchored to the initial student.
        """
        reference = self.selection.reference
        if method.train_action_type or reference is None:
            return True
        original = self.selection.branches[ORIGINAL].sample.action
        return original is None or original.action_type != reference.action_type

    def to_record(self) -> NodeRecord:
        side: NodeSide = {"side": self.side} if self.side else {}
        return {
            "dialogue": self.dialogue,
            "turn": self.turn,
            **side,
            "admitted": self.admitted,
            "status": self.status,
            "loss_group": self.loss_group,
            **self.selection.to_record(),
        }


def truncate_to_target(nodes: list[Node], target: int | None) -> list[Node]:
    """Marks the admitted nodes after the first `target` as `over_target`. A preference pair is never split."""
    admitted_indices = [index for index, node in enumerate(nodes) if node.admitted]
    if target is None or len(admitted_indices) <= target:
        return nodes
    last_dialogue = nodes[admitted_indices[target - 1]].dialogue
    truncated = list(nodes)
    for index in admitted_indices[target:]:
        node = nodes[index]
        if not (node.side and node.dialogue == last_dialogue):
            truncated[index] = dataclasses.replace(node, status=NodeStatus.OVER_TARGET)
    return truncated


async def collect_student_nodes(
    context: RolloutContext, teacher: Policy, method: Method, scenario: Scenario, score_all_branches: bool
) -> tuple[Trajectory, list[Node]]:
    """Plays `scenario`, selects a reference for each action of A, and has the teacher score the action.

    The dialogue always continues with the original action, so each node is built concurrently with the later turns.
    """

    async def build_node(dialogue: Dialogue, original: ActionSample) -> Node:
        node = Node.from_sample(original)
        if method.proposers:
            selection = await select_reference(context, teacher, method, dialogue, original, score_all_branches)
            node = dataclasses.replace(node, selection=selection)
            if selection.reference is None:
                return dataclasses.replace(node, status=NodeStatus.NO_REFERENCE)
        if method.show_reference and (reference := node.selection.reference):
            prompt = context.prompts.build_reference_prompt(dialogue, reference, method.instruction)
        else:
            prompt = context.prompts.build_action_prompt(dialogue, method.instruction)
        origin = context.make_origin(Purpose.TEACHER, dialogue.turn)
        scores = await context.score_tokens(teacher, origin, prompt, node.completion.token_ids, is_action=True)
        if scores is None:
            return dataclasses.replace(node, status=NodeStatus.TOO_LONG)
        return dataclasses.replace(node, teacher_scores=scores)

    tasks: list[Future[Node]] = []

    async def start_node(dialogue: Dialogue, original: ActionSample) -> None:
        if dialogue.active_seat == A:
            tasks.append(await start_task(build_node(dialogue, original)))

    trajectory = await play_dialogue(context, Dialogue.start(scenario, context.rules), start_node)
    return trajectory, [await task for task in tasks]


async def collect_demonstration_nodes(context: RolloutContext, scenario: Scenario) -> tuple[Trajectory, list[Node]]:
    """Plays `scenario` and admits every action of A, unless a failed action ended the dialogue (teacher SFT)."""
    nodes: list[Node] = []

    async def add_node(dialogue: Dialogue, sample: ActionSample) -> None:
        if dialogue.active_seat == A:
            nodes.append(Node.from_sample(sample))

    trajectory = await play_dialogue(context, Dialogue.start(scenario, context.rules), add_node)
    if not trajectory.dialogue.end_reasons:
        return trajectory, [dataclasses.replace(node, status=NodeStatus.INCOMPLETE) for node in nodes]
    return trajectory, nodes
