"""The work of one judge on one evaluation: its stored record, its pending cases and their ratings."""

import contextlib
from collections.abc import Iterator

from tact_jax.dialogue.environment import Dialogue
from tact_jax.evaluation.config import JudgeConfig
from tact_jax.evaluation.judge_prompts import CLARIFICATION, JudgePrompts, Question, ScoreQuestion
from tact_jax.evaluation.rating_parser import InvalidRatingError, SchemaEchoError, parse_rating
from tact_jax.evaluation.records import Identity, JudgeDescription, RatingLine, Scores
from tact_jax.evaluation.rubric import Rubric
from tact_jax.evaluation.rubric_function import FunctionJudge
from tact_jax.evaluation.store import Evaluation, merge_scores
from tact_jax.inference.endpoint import Endpoint
from tact_jax.inference.endpoint_client import is_permanent_failure
from tact_jax.inference.local_model import LocalModel
from tact_jax.inference.model_spec import ModelSpec, get_model_name
from tact_jax.inference.remote_model import has_default_temperature
from tact_jax.language_model import (
    ContextLengthError,
    EndpointUnavailableError,
    LanguageModel,
    RequestOrigin,
    Sampling,
)
from tact_jax.runs.agents import AgentCheckpoint
from tact_jax.utils import event_loop
from tact_jax.utils.hashing import hash_json
from tact_jax.utils.seeds import derive_seed

_SCORE_DIGITS = 4
_REASON_SAMPLING = Sampling(temperature=0.0, max_tokens=48)


class JudgeTask:
    """Stores the judge's record on construction. Call `open_log` before rating the `pending_cases`."""

    def __init__(
        self,
        evaluation: Evaluation,
        rubric: Rubric,
        identity: Identity,
        description: JudgeDescription,
        version_1_judge: Identity,
    ) -> None:
        self._evaluation = evaluation
        self._rubric = rubric
        # A benchmark's templates describe its criteria, so their hash identifies them.
        self._stores_rubric = rubric != evaluation.benchmark.rubric or bool(rubric.primary.question)
        if self._stores_rubric:
            description["rubric"] = rubric.to_record()
            identity = identity | {"rubric": hash_json(description["rubric"] | {"name": None})[:16]}
        self.key = evaluation.add_judge(identity, description, identity | {"judge": version_1_judge})

    def open_log(self, open_logs: contextlib.ExitStack) -> None:
        """Locks the judge's ratings until `open_logs` closes, and sets `pending_cases`."""
        evaluation = self._evaluation
        self._append_line = open_logs.enter_context(evaluation.get_rating_log(self.key).open_writer())
        self._dialogues = evaluation.read_dialogues()
        self._scores = merge_scores(evaluation.read_ratings(self.key, self._dialogues))
        unrated = (case for case in self._dialogues if not self._rubric.is_complete(self._scores.get(case, {})))
        # Cases that failed before go last, so that their failures cannot stop the executor before the others run.
        self.pending_cases = sorted(unrated, key=lambda case: (case in self._scores, case))

    def _make_line(self, case: str, is_clarified: bool = False) -> RatingLine:
        dialogue_hash = self._evaluation.compute_dialogue_hash(self._dialogues[case])
        return {"case": case, "dialogue_hash": dialogue_hash, "scores": None, "clarified": is_clarified}

    def _restore_dialogue(self, case: str) -> Dialogue:
        return self._evaluation.restore_dialogue(self._dialogues[case])


class FunctionTask(JudgeTask):
    """Rates with a Python function."""

    def __init__(self, evaluation: Evaluation, judge: FunctionJudge) -> None:
        self._judge = judge
        identity = {"judge": judge.identity, "prompts": {"name": "Python function", "hash": None}}
        super().__init__(evaluation, judge.rubric, identity, {"name": judge.name, "parameters": None}, judge.identity)

    def rate_case(self, case: str) -> None:
        rating = self._judge.rate_dialogue(self._restore_dialogue(case))
        self._append_line(self._make_line(case) | {"scores": rating.scores, "reasons": rating.reasons})


class ModelTask[QuestionT](JudgeTask):
    """Rates with a model, by one request for each of a case's questions."""

    def __init__(
        self, evaluation: Evaluation, rubric: Rubric, config: JudgeConfig, spec: ModelSpec, temperature: float
    ) -> None:
        self.spec = spec
        self._config = config
        prompt_set = evaluation.manifest["identity"]["prompts"]["name"]
        self._prompts = JudgePrompts(rubric, prompt_set, config.template_overrides, not isinstance(spec, Endpoint))
        identity = {"judge": spec.identity, "prompts": self._prompts.identity, "temperature": temperature}
        parameter_count = None if isinstance(spec, Endpoint) else spec.base.parameter_count
        description: JudgeDescription = {"name": get_model_name(spec), "parameters": parameter_count}
        super().__init__(evaluation, rubric, identity, description, spec.version_1_identity)

    def open_log(self, open_logs: contextlib.ExitStack) -> None:
        super().open_log(open_logs)
        if self.pending_cases:  # Raises a template's error before any weights load.
            self._list_questions(self.pending_cases[0])

    async def rate_case(self, model: LanguageModel, case: str, origin: RequestOrigin) -> None:
        questions = self._list_questions(case)
        await event_loop.gather(self._request_rating(model, case, question, origin) for question in questions)

    def _list_questions(self, case: str) -> list[QuestionT]:
        system_prompt = self._dialogues[case].get("system_prompt", "")
        return list(self._build_questions(self._restore_dialogue(case), system_prompt, self._scores.get(case, {})))

    def _build_questions(self, dialogue: Dialogue, system_prompt: str, scored: Scores) -> Iterator[QuestionT]:
        raise NotImplementedError

    async def _request_rating(
        self, model: LanguageModel, case: str, question: QuestionT, origin: RequestOrigin
    ) -> None:
        raise NotImplementedError


class LocalTask(ModelTask[ScoreQuestion]):
    """Scores each criterion by the expectation over a local model's probabilities of the valid answers."""

    def __init__(self, evaluation: Evaluation, rubric: Rubric, config: JudgeConfig, spec: AgentCheckpoint) -> None:
        super().__init__(evaluation, rubric, config, spec, temperature=1.0)

    def _build_questions(self, dialogue: Dialogue, system_prompt: str, scored: Scores) -> Iterator[ScoreQuestion]:
        return self._prompts.build_score_questions(dialogue, system_prompt, scored)

    async def _request_rating(
        self, model: LanguageModel, case: str, question: ScoreQuestion, origin: RequestOrigin
    ) -> None:
        assert isinstance(model, LocalModel)
        line = self._make_line(case)
        name = question.criterion.name
        answers = list(question.answers)
        scores = list(question.answers.values())
        try:
            probabilities = await model.compute_answer_probabilities(question.prompt, answers, origin)
            line["scores"] = {name: round(float(probabilities @ scores), _SCORE_DIGITS)}
            line["probabilities"] = {
                str(score): round(probability, _SCORE_DIGITS)
                for score, probability in zip(scores, probabilities.tolist(), strict=True)
            }
            # The reason follows the score, so it cannot change it. Decoding is slow, so only one criterion gets one.
            if self._config.explain and question.reason_request and question.criterion == self._rubric.primary:
                prompt = question.build_reason_prompt(answers[probabilities.argmax()])
                reason = await model.sample(prompt, _REASON_SAMPLING, 0, None, origin)
                line["reasons"] = {name: reason.text.strip() + ("" if reason.ended else "...")}
        except ContextLengthError as error:
            if line["scores"] is None:
                line["failure"] = str(error)
        self._append_line(line)


class EndpointTask(ModelTask[Question]):
    """Asks an endpoint for its scores as JSON."""

    def __init__(self, evaluation: Evaluation, rubric: Rubric, config: JudgeConfig, spec: Endpoint) -> None:
        temperature = rubric.temperature if config.temperature is None else config.temperature
        self._sampling = Sampling(temperature=temperature, max_tokens=config.max_tokens or rubric.max_tokens)
        super().__init__(evaluation, rubric, config, spec, temperature)

    def _build_questions(self, dialogue: Dialogue, system_prompt: str, scored: Scores) -> Iterator[Question]:
        return self._prompts.build_questions(dialogue, system_prompt, scored)

    async def _request_rating(self, model: LanguageModel, case: str, question: Question, origin: RequestOrigin) -> None:
        """Stores a line for each answer or failure. A schema echo gets one clarification, which uses no pass."""
        remaining_passes = self._config.passes
        is_clarified = False
        while remaining_passes:
            line = self._make_line(case, is_clarified)
            should_retry = False
            try:
                await self._sample_answer(model, question, origin, line)
            except SchemaEchoError as error:
                line["failure"] = str(error)
                should_retry = not is_clarified
                question = question.with_follow_up(line["text"], CLARIFICATION)
                is_clarified = True
            except InvalidRatingError as error:
                line["failure"] = str(error)
                should_retry = True
                remaining_passes -= 1
            except ContextLengthError as error:
                line["failure"] = str(error)
            except EndpointUnavailableError as error:
                line["outage"] = str(error)
                if is_permanent_failure(error):
                    line["permanent"] = True
            self._append_line(line)
            if not should_retry:
                return

    async def _sample_answer(
        self, model: LanguageModel, question: Question, origin: RequestOrigin, line: RatingLine
    ) -> None:
        """Writes the answer to `line`, and then its scores if they are valid."""
        seed = derive_seed(line["case"], question.criteria[0].name)
        answer = await model.sample(question.prompt, self._sampling, seed, question.output_format, origin)
        line["text"] = answer.text
        if has_default_temperature(answer):
            line["default_temperature"] = True
        if not answer.ended:
            raise InvalidRatingError("it was cut off")
        dialogue = self._restore_dialogue(line["case"])
        names = [role.name for role in dialogue.scenario.roles]
        utterances = (action.argument for action in dialogue.actions)
        rating = parse_rating(answer.text, question.criteria, question.layout, names, utterances)
        line["scores"] = rating.scores
        if self._stores_rubric:
            line["reasons"] = rating.reasons
