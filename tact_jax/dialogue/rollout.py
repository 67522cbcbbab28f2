"""The rollout loop, shared by training, evaluation and the continuation study."""

import dataclasses
from collections.abc import Awaitable, Callable

from tact_jax.dialogue.context import ActionSample, RolloutContext
from tact_jax.dialogue.environment import Dialogue
from tact_jax.dialogue.records import DialogueRecord, Purpose, TurnRecord

type ActionCallback = Callable[[Dialogue, ActionSample], Awaitable[None]]


@dataclasses.dataclass(frozen=True)
class Trajectory:
    """A played dialogue. `samples` has one entry for each turn, and one more if a failed action ended it."""

    index: int
    dialogue: Dialogue
    samples: list[ActionSample]

    @property
    def end_reasons(self) -> list[str]:
        return self.dialogue.end_reasons or [str(self.samples[-1].failure)]

    def to_record(self) -> DialogueRecord:
        turns: list[TurnRecord] = [
            {"turn": turn, "seat": "AB"[self.dialogue.get_seat(turn)], **sample.to_record()}
            for turn, sample in enumerate(self.samples)
        ]
        return {
            "dialogue": self.index,
            "scenario": self.dialogue.scenario.to_record(),
            "turns": turns,
            "end_reasons": self.end_reasons,
        }


async def play_dialogue(
    context: RolloutContext, dialogue: Dialogue, on_action: ActionCallback | None = None
) -> Trajectory:
    """Plays `dialogue` until it ends or an action fails. Its existing turns are kept and have no cost.

    `on_action` receives the dialogue before each valid action, and that action's sample.
    """
    samples = [ActionSample(action) for action in dialogue.actions]
    while not dialogue.end_reasons:
        origin = context.make_origin(Purpose.ACT, dialogue.turn)
        sample = await context.sample_turn(dialogue, origin, context.get_seed(dialogue.turn, "act"))
        samples.append(sample)
        if sample.action is None:
            break
        if on_action:
            await on_action(dialogue, sample)
        dialogue = dialogue.with_action(sample.action)
    return Trajectory(context.dialogue, dialogue, samples)
