"""Converts episodes that SOTOPIA played into an evaluation, so that they can be judged again and reported."""

import contextlib
import json
from pathlib import Path
from typing import cast

from tact_jax.data.datasets.episodes import read_episodes
from tact_jax.data.records import read_records
from tact_jax.dialogue.context import ActionSample
from tact_jax.dialogue.environment import Dialogue, Rules
from tact_jax.dialogue.rollout import Trajectory
from tact_jax.dialogue.scenario import SOTOPIA, compute_scenarios_hash
from tact_jax.errors import UserError
from tact_jax.evaluation.rating_parser import InvalidRatingError, parse_rating
from tact_jax.evaluation.records import DialogueLine, build_manifest
from tact_jax.evaluation.store import Evaluation
from tact_jax.runs.identity import serialize_rules
from tact_jax.utils.hashing import hash_json

_AS_PUBLISHED = "as published"
_PUBLISHED_PROMPTS = {"name": _AS_PUBLISHED, "hash": None}


def import_episodes(file: Path, out: str | Path) -> Evaluation:
    """Stores the episodes of `file` in the directory `out`, with their ratings as one judge and no token counts."""
    episodes = read_episodes(read_records(file))
    if not episodes:
        raise UserError(f"{file} holds no episode.")
    dialogues = {case: dialogue for case, (_, dialogue) in episodes.items()}
    judge_names = {case: episode.experiment_model_name_pairs[0] for case, (episode, _) in episodes.items()}
    rewards = {case: episode.rewards for case, (episode, _) in episodes.items()}
    version_1_identity = {
        "cases": compute_scenarios_hash(dialogue.scenario for dialogue in dialogues.values()),
        "agent": hash_json([dialogue.raw_lines for dialogue in dialogues.values()]),
        "partner": _AS_PUBLISHED,
        "prompts": _PUBLISHED_PROMPTS,
        "rules": serialize_rules(Rules()),
    }
    # The identity also covers the ratings and their judges, so that an edit of either is detected.
    ratings = [[judge_names[case], rewards[case]] for case in episodes]
    manifest = build_manifest(
        identity=version_1_identity | {"agent": hash_json([version_1_identity["agent"], ratings])},
        version_1_identity=version_1_identity,
        name=file.stem,
        partner=_AS_PUBLISHED,
        panel=file.name,
        benchmark=SOTOPIA,
        scenarios={case: dialogue.scenario for case, dialogue in dialogues.items()},
    )
    evaluation = Evaluation.open_for_writing(out, manifest)
    judge_name = ", ".join(sorted(set(judge_names.values())))
    judge_identity = {"judge": judge_name, "prompts": _PUBLISHED_PROMPTS}
    key = evaluation.add_judge(judge_identity, {"name": judge_name, "parameters": None})
    rubric = evaluation.benchmark.rubric
    with (
        evaluation.append_dialogues() as append_dialogue,
        evaluation.get_rating_log(key).open_writer() as append_rating,
    ):
        stored_cases = evaluation.read_dialogues().keys()
        rated_cases = evaluation.read_scores(key).keys()
        for case, dialogue in dialogues.items():
            line = _make_dialogue_line(case, dialogue)
            if case not in stored_cases:
                append_dialogue(line)
            if case not in rated_cases:
                text = json.dumps(dict(zip(("agent_1", "agent_2"), rewards[case], strict=False)))
                with contextlib.suppress(InvalidRatingError):  # An episode whose judge failed stays unrated.
                    scores = parse_rating(text, rubric.criteria, rubric.answer_layout, names=("", "")).scores
                    dialogue_hash = evaluation.compute_dialogue_hash(line)
                    append_rating({"case": case, "dialogue_hash": dialogue_hash, "scores": scores, "clarified": False})
    return evaluation


def _make_dialogue_line(case: str, dialogue: Dialogue) -> DialogueLine:
    record = Trajectory(0, dialogue, [ActionSample(action) for action in dialogue.actions]).to_record()
    return cast(DialogueLine, {"case": case, "complete": True, **record, "end_reasons": dialogue.end_reasons})
