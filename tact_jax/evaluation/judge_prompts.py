"""Builds the prompts and output formats with which a judge model is asked for a rubric's scores."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tact_jax.dialogue.environment import Dialogue
from tact_jax.dialogue.templating import TemplateSet
from tact_jax.errors import UserError
from tact_jax.evaluation.rubric import AnswerLayout, Criterion, CriterionType, Rubric
from tact_jax.language_model import Message, OutputFormat, Prompt, make_object_schema

_SINGLE_SCORE = "single_score"
_REASON = "reason"
CLARIFICATION = "That is the schema. Answer with one JSON object that follows it and holds your ratings."
EXPECTED_SCORE_SUFFIX = ", expected score"  # Ends the name of a local judge's prompts.
_STRING_SCHEMA = {"type": "string"}


@dataclasses.dataclass(frozen=True)
class ScoreQuestion:
    """A local judge's request for one criterion. The score is the expectation over `answers`."""

    criterion: Criterion
    prompt: Prompt
    reason_request: str | None  # The message that then asks for the evidence, if the rubric has one.

    @property
    def answers(self) -> dict[str, float]:
        """Maps the start of each valid answer to its score."""
        if self.criterion.type == CriterionType.BOOLEAN:
            return {"Yes": 1, "No": 0}
        return {f'{{"score": {choice}': choice for choice in self.criterion.choices}

    def build_reason_prompt(self, answer: str) -> Prompt:
        """Returns the prompt that asks the judge to support `answer`, a key of `answers`."""
        assert self.reason_request
        closing = "" if self.criterion.type == CriterionType.BOOLEAN else "}"
        return _append_exchange(self.prompt, answer + closing, self.reason_request)


@dataclasses.dataclass(frozen=True)
class Question:
    """One request to an endpoint, whose answer must score all of `criteria`."""

    criteria: list[Criterion]
    prompt: Prompt
    layout: AnswerLayout

    @property
    def output_format(self) -> OutputFormat:
        """Has only a JSON schema, since no local model samples under it."""
        return OutputFormat(openings=(), pattern="", schema=self._build_schema())

    def _build_schema(self) -> dict[str, Any]:
        if self.layout == AnswerLayout.SINGLE:
            (criterion,) = self.criteria
            return make_object_schema(reason=_STRING_SCHEMA, **{criterion.answer_key: {"enum": criterion.choices}})
        if self.layout == AnswerLayout.BY_CRITERION:
            schemas = {
                criterion.answer_key: make_object_schema(reason=_STRING_SCHEMA, score={"enum": criterion.choices})
                for criterion in self.criteria
            }
            return make_object_schema(**schemas)
        seats: dict[str, dict[str, Any]] = {}
        for criterion in self.criteria:
            items = [_STRING_SCHEMA, {"enum": criterion.choices}]
            pair_schema = {"type": "array", "prefixItems": items, "minItems": 2, "maxItems": 2}
            seats.setdefault(f"agent_{criterion.seat + 1}", {})[criterion.answer_key] = pair_schema
        seat_schemas = {key: make_object_schema(**properties) for key, properties in seats.items()}
        return make_object_schema(evaluations=make_object_schema(**seat_schemas))

    def with_follow_up(self, answer: str, request: str) -> Question:
        """Returns the question that continues this one with the judge's `answer` and a new `request`."""
        return dataclasses.replace(self, prompt=_append_exchange(self.prompt, answer, request))


class JudgePrompts:
    """The templates of `rubric` for one judge, and for dialogues that were played with the prompt set `prompt_set`."""

    def __init__(self, rubric: Rubric, prompt_set: str, overrides: Mapping[str, str], is_local: bool) -> None:
        self._rubric = rubric
        self._is_local = is_local
        self._uses = list(dict.fromkeys(criterion.template for criterion in rubric.criteria))
        names = {**rubric.templates, **rubric.templates_by_prompt_set.get(prompt_set, {}), **overrides}
        required_uses = list(self._uses)
        if is_local:
            required_uses += [_REASON, _SINGLE_SCORE] if _REASON in names else [_SINGLE_SCORE]
        if missing_uses := [use for use in required_uses if use not in names]:
            raise UserError(f"The rubric {rubric.name} has no template for {', '.join(missing_uses)}.")
        self._templates = TemplateSet({use: names[use] for use in required_uses})

    @property
    def identity(self) -> dict[str, str]:
        """The name and hash of the prompts, as a judge's stored identity has them."""
        identity = self._templates.get_identity(*self._templates.sources)
        if self._is_local:
            identity["name"] += EXPECTED_SCORE_SUFFIX
        return identity

    def build_questions(self, dialogue: Dialogue, system_prompt: str, scored: Collection[str]) -> Iterator[Question]:
        """Yields an endpoint's questions for the criteria whose names are not in `scored`. `system_prompt` is A's."""
        for text, variables in self._render_templates(dialogue, system_prompt, scored):
            yield Question(variables["criteria"], Prompt([_make_user_message(text)]), self._rubric.answer_layout)

    def build_score_questions(
        self, dialogue: Dialogue, system_prompt: str, scored: Collection[str]
    ) -> Iterator[ScoreQuestion]:
        """As `build_questions`, for a local model. The prompts of one template differ only in their last lines."""
        for text, variables in self._render_templates(dialogue, system_prompt, scored):
            for criterion in variables["criteria"]:
                if criterion.name not in scored:
                    yield self._build_score_question(criterion, text, variables)

    def _render_templates(
        self, dialogue: Dialogue, system_prompt: str, scored: Collection[str]
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields the text and the variables of each template that has a criterion outside `scored`."""
        for use in self._uses:
            criteria = [criterion for criterion in self._rubric.criteria if criterion.template == use]
            if any(criterion.name not in scored for criterion in criteria):
                variables = self._get_variables(dialogue) | {"system_prompt": system_prompt, "criteria": criteria}
                yield self._templates.render_template(use, variables), variables

    def _build_score_question(self, criterion: Criterion, text: str, variables: dict[str, Any]) -> ScoreQuestion:
        variables = variables | {
            "criterion": criterion,
            "dimension": criterion.answer_key,
            "name": variables["ab"[criterion.seat]]["name"],
            "lowest": criterion.minimum,
            "highest": criterion.maximum,
        }
        request = self._templates.render_template(_SINGLE_SCORE, variables)
        # The second rendering marks the end of `text`, the prefix that all criteria share.
        prompt = Prompt([_make_user_message(f"{text}\n\n{request}")], lambda: [_make_user_message(f"{text}\n\n...")])
        has_reason = _REASON in self._templates.sources
        return ScoreQuestion(
            criterion, prompt, self._templates.render_template(_REASON, variables) if has_reason else None
        )

    def _get_variables(self, dialogue: Dialogue) -> dict[str, Any]:
        scenario = dialogue.scenario
        role_a, role_b = (
            vars(dataclasses.replace(role, goal=goal, situation=scenario.judge_situation))
            for role, goal in zip(scenario.roles, scenario.judge_goals, strict=True)
        )
        return {
            "situation": scenario.judge_situation,
            "a": role_a,
            "b": role_b,
            "turns": dialogue.lines,
            "single_score": self._is_local,
            "metadata": scenario.metadata,
        }


def _make_user_message(text: str) -> Message:
    return {"role": "user", "content": text}


def _append_exchange(prompt: Prompt, answer: str, request: str) -> Prompt:
    return Prompt([*prompt.messages, {"role": "assistant", "content": answer}, _make_user_message(request)])
