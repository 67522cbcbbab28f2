"""Measures a judge against known outcomes: python -m benchmarks.judges MODEL [--episodes FILE]"""

import argparse
import dataclasses
import itertools
import time
from pathlib import Path
from typing import cast

import numpy as np
import scipy
import yaml

from tact_jax.cli.compilation_cache import enable_compilation_cache
from tact_jax.data.sources import load_scenarios
from tact_jax.dialogue.actions import Action
from tact_jax.dialogue.context import ActionSample
from tact_jax.dialogue.environment import ChatRules, Dialogue
from tact_jax.dialogue.rollout import Trajectory
from tact_jax.evaluation.benchmarks import chat, sotopia
from tact_jax.evaluation.config import JudgeConfig
from tact_jax.evaluation.episode_import import import_episodes
from tact_jax.evaluation.judge import judge
from tact_jax.evaluation.records import DialogueLine, Scores, build_manifest
from tact_jax.evaluation.rubric import Rubric
from tact_jax.evaluation.store import Evaluation
from tact_jax.inference.model_pool import ModelPool
from tact_jax.report.bootstrap import Bootstrap
from tact_jax.report.tables import format_estimate
from tact_jax.runs.identity import serialize_rules
from tact_jax.utils.hashing import hash_json

DIALOGUES_PATH = Path(__file__).with_name("judge_dialogues.yaml")
OUTCOMES = ("success", "failure")
LENGTHS = ("short", "long")
_GOAL_CRITERIA = ("goal", "partner_goal")


def write_constructed_chats(path: Path) -> Evaluation:
    """Stores the chats of DIALOGUES_PATH as an evaluation. A case's id is INDEX/OUTCOME/LENGTH."""
    businesses = yaml.safe_load(DIALOGUES_PATH.read_bytes())
    cases = [(business["system_prompt"], case) for business in businesses for case in business["cases"]]
    lines = []
    scenarios = {}
    for (index, (system_prompt, case)), outcome, length in itertools.product(enumerate(cases), OUTCOMES, LENGTHS):
        row = {"scenario": case["situation"], "goal_a": "Resolve the request.", "goal_b": "Get the request resolved."}
        scenario = load_scenarios([row | {"name_a": "Agent", "name_b": "Customer"}])[0]
        texts = (case["customer"][0], case["question"][length], case["customer"][1], case[outcome][length])
        actions = tuple(Action("speak", text) for text in texts)
        dialogue = dataclasses.replace(Dialogue.start(scenario, ChatRules(max_turns=4)), actions=actions)
        case_id = f"{index:02d}/{outcome}/{length}"
        record = Trajectory(0, dialogue, [ActionSample(action) for action in actions]).to_record()
        lines.append(cast(DialogueLine, {"case": case_id, "complete": True, "system_prompt": system_prompt, **record}))
        scenarios[case_id] = scenario
    identity = {
        "agent": hash_json(businesses),
        "prompts": {"name": "model-written", "hash": None},
        "rules": serialize_rules(ChatRules(max_turns=4)),
    }
    manifest = build_manifest(
        identity=identity,
        name="constructed",
        partner="model-written",
        panel=DIALOGUES_PATH.name,
        benchmark=chat.CHAT,
        scenarios=scenarios,
    )
    evaluation = Evaluation.open_for_writing(path, manifest)
    with evaluation.append_dialogues() as append_line:
        for line in lines:
            if line["case"] not in evaluation.reused_cases:
                append_line(line)
    return evaluation


def rate_evaluation(evaluation: Evaluation, model: str, rubric: Rubric, pool: ModelPool) -> dict[str, Scores]:
    """Returns every case's scores. Stored ratings are reused."""
    start_time = time.perf_counter()
    (key,) = judge([evaluation], [JudgeConfig(model=model, rubric=rubric, explain=False)], pool=pool)
    scores = evaluation.read_scores(key)
    if len(scores) < len(evaluation.cases):
        raise SystemExit(f"Only {len(scores)} of {len(evaluation.cases)} cases in {evaluation.path} were rated.")
    print(f"Rated {len(scores)} cases in {time.perf_counter() - start_time:.0f} s")
    return scores


def print_constructed_figures(scores: dict[str, Scores]) -> None:
    """The intervals resample the cases, each with its four chats."""
    indices = sorted({case.partition("/")[0] for case in scores})
    values = np.array(
        [
            [[scores[f"{index}/{outcome}/{length}"]["resolved"] for length in LENGTHS] for outcome in OUTCOMES]
            for index in indices
        ]
    )
    successes, failures = values[:, 0], values[:, 1]
    figures = {
        "Agreement at a threshold of 0.5, %": ((successes > 0.5).mean(1) + (failures <= 0.5).mean(1)) / 2,
        "A success outscores a failure of the same case, %": (successes[:, :, None] > failures[:, None]).mean((1, 2)),
        "Success minus failure, points": (successes - failures).mean(1),
        "Long minus short, points": (values[:, :, 1] - values[:, :, 0]).mean(1),
    }
    series = [list(zip(indices, 100 * case_values, strict=True)) for case_values in figures.values()]
    for name, estimate in zip(figures, Bootstrap(indices, 0).estimate_means(series), strict=True):
        print(f"{name}: {format_estimate(estimate, 1)}", flush=True)


def print_episode_figures(evaluation: Evaluation, scores: dict[str, Scores]) -> None:
    """Compares both seats' Goal with the published ratings. The interval resamples the episodes."""
    (published_key,) = (key for key, record in evaluation.read_judges().items() if "rubric" not in record)
    published = evaluation.read_scores(published_key)
    ratings = [(case, scores[case][name], published[case][name]) for case in published for name in _GOAL_CRITERIA]
    cases, actual, expected = zip(*ratings, strict=True)
    correlation = Bootstrap(published, 0).estimate_spearman(ratings)
    print(f"Spearman's correlation with {len(ratings)} published Goal ratings: {format_estimate(correlation, 2)}")
    print(f"Mean Goal: {np.mean(actual):.1f}, published {np.mean(expected):.1f}")
    dialogues = evaluation.read_dialogues()
    lengths = [sum(len(line) for line in evaluation.restore_dialogue(dialogues[case]).lines) for case in cases]
    for name, values in (("this judge", actual), ("the published ratings", expected)):
        print(f"Spearman's correlation of length with {name}: {scipy.stats.spearmanr(lengths, values).statistic:.2f}")


def main(options: argparse.Namespace) -> None:
    enable_compilation_cache()
    pool = ModelPool()
    evaluation = write_constructed_chats(options.out / "constructed")
    rubric = Rubric(name=chat.CHAT, criteria=[chat.RUBRIC.primary])
    print_constructed_figures(rate_evaluation(evaluation, options.model, rubric, pool))
    if options.episodes:
        evaluation = import_episodes(options.episodes, options.out / "episodes")
        criteria = [criterion for criterion in sotopia.RUBRIC.criteria if criterion.name in _GOAL_CRITERIA]
        rubric = dataclasses.replace(sotopia.RUBRIC, criteria=criteria, metrics=())
        print_episode_figures(evaluation, rate_evaluation(evaluation, options.model, rubric, pool))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a local model, or MODEL@URL")
    parser.add_argument("--episodes", type=Path, help="a file of rated SOTOPIA episodes")
    parser.add_argument("--out", type=Path, default=Path("runs/judges"), help="keeps the ratings, so a rerun resumes")
    main(parser.parse_args())
