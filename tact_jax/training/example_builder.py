"""Converts a batch's admitted nodes to the update's examples."""

import dataclasses
from collections.abc import Callable, Sequence

from tact_jax.dialogue.actions import find_action_type_tokens
from tact_jax.dialogue.records import PreferenceSide
from tact_jax.engine.grammar import Grammar
from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.method.collect import Node
from tact_jax.training.config import TrainConfig
from tact_jax.training.examples import Example, Scores


@dataclasses.dataclass(frozen=True)
class ExampleBuilder:
    """`score_with_initial_student` runs one forward pass, with the adapter that the run started from."""

    config: TrainConfig
    grammar: Grammar
    tokenizer: ChatTokenizer
    score_with_initial_student: Callable[[Sequence[Example]], list[Scores]]

    def build_examples(self, nodes: Sequence[Node]) -> list[Example]:
        """Returns one example for each node, in order."""
        is_constrained = self.config.constrain_json and self.config.data_source.generates_rollouts
        grammar_state = self.grammar.get_initial_state(self.config.rules.output_format() if is_constrained else None)
        examples = [self._build_example(node, grammar_state) for node in nodes]
        examples = self._add_anchor_logprobs(examples, [self._find_anchored_tokens(node) for node in nodes])
        if not self.config.loss.needs_reference_logprobs:
            return examples
        return [
            dataclasses.replace(example, teacher_logprobs=scores.policy_logprobs)
            for example, scores in zip(examples, self.score_with_initial_student(examples), strict=True)
        ]

    def _build_example(self, node: Node, grammar_state: int) -> Example:
        return Example(
            prompt_ids=node.completion.prompt_ids,
            token_ids=node.completion.token_ids,
            teacher_logprobs=node.teacher_scores.policy_logprobs if node.teacher_scores else None,
            teacher_hidden=node.teacher_scores.hidden if node.teacher_scores else None,
            reference_ids=node.selection.reference_ids,
            grammar_state=grammar_state,
            dialogue=node.dialogue,
            snapshot=node.completion.snapshot if self.config.data_source.is_on_policy else None,
            is_rejected=node.side == PreferenceSide.REJECTED,
        )

    def _find_anchored_tokens(self, node: Node) -> list[int]:
        rules = self.config.rules
        if node.trains_action_type(self.config.method) or rules.output_format() is None or len(rules.action_types) < 2:
            return []
        return find_action_type_tokens(self.tokenizer.decode_incrementally(node.completion.token_ids))

    def _add_anchor_logprobs(self, examples: list[Example], token_indices: list[list[int]]) -> list[Example]:
        """Sets each example's `anchor_logprobs`. The forward pass ends at its last anchored token."""
        prefixes = [
            dataclasses.replace(
                example, token_ids=example.token_ids[: indices[-1] + 1], teacher_logprobs=None, teacher_hidden=None
            )
            for example, indices in zip(examples, token_indices, strict=True)
            if indices
        ]
        if not prefixes:
            return examples
        initial_scores = iter(self.score_with_initial_student(prefixes))
        anchored_examples = []
        for example, indices in zip(examples, token_indices, strict=True):
            logprobs = next(initial_scores).policy_logprobs if indices else []
            anchor_logprobs = {index: logprobs[index] for index in indices}
            anchored_examples.append(dataclasses.replace(example, anchor_logprobs=anchor_logprobs))
        return anchored_examples
