"""Times `tact report` on generated evaluations, and on a run that is repeated up to the paper's size."""

import argparse
import math
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.synthetic import read_corpus
from tact_jax.data.sources import load_scenarios
from tact_jax.dialogue.environment import Rules
from tact_jax.evaluation.benchmarks.sotopia import DIMENSIONS
from tact_jax.evaluation.records import build_manifest
from tact_jax.evaluation.store import Evaluation
from tact_jax.runs.directory import RunDirectory
from tact_jax.runs.identity import serialize_rules
from tact_jax.runs.schema import BatchRecords, JsonObject, RecordKind
from tact_jax.runs.writer import RunWriter
from tact_jax.utils.storage import encode_json_lines


def _make_random_turns(rng: random.Random, words: list[str]) -> list[JsonObject]:
    costs = [rng.randint(10, 90) for _ in range(rng.randint(10, 20))]
    return [
        {
            "seat": "AB"[index % 2],
            "cost": cost,
            "action": {"action_type": "speak", "argument": " ".join(rng.choices(words, k=cost))},
        }
        for index, cost in enumerate(costs)
    ]


def write_evaluation(path: Path, name: str, case_count: int, missing: float = 0.0) -> pd.DataFrame:
    """Writes an evaluation with random dialogues and ratings, and returns each case's expected metrics.

    `missing` is the probability that a case has no dialogue, and also that a dialogue has no rating.
    """
    rng = random.Random(name)
    words = " ".join(read_corpus()).split()
    prompts = {"name": "tact", "hash": ""}
    identity = {"agent": name, "prompts": prompts, "rules": serialize_rules(Rules())}
    manifest = build_manifest(
        identity=identity, name=name, partner="initial", panel="generated", benchmark="sotopia", scenarios={}
    )
    manifest["cases"] = [
        {"id": f"case{index}", "cluster": f"scenario{index // 5}", "hard": index < case_count / 6.5}
        for index in range(case_count)
    ]
    evaluation = Evaluation.open_for_writing(path, manifest)
    judge_key = evaluation.add_judge({"prompts": prompts}, {"name": "random", "parameters": None})
    scenario = load_scenarios("builtin")[0].to_record()
    dialogues = []
    ratings = []
    expected_rows = []
    for case in manifest["cases"]:
        if rng.random() < missing:
            continue
        turns = _make_random_turns(rng, words)
        dialogues.append(
            {"case": case["id"], "complete": True, "scenario": scenario, "turns": turns, "end_reasons": ["leave"]}
        )
        scores = {}
        if rng.random() >= missing:
            scores = {dimension: rng.randint(*limits) for dimension, limits in DIMENSIONS.items()}
        all_scores = scores | {f"partner_{dimension}": 0 for dimension in scores}
        ratings.append({"case": case["id"], "scores": all_scores or None, "clarified": False})
        token_count = sum(turn["cost"] for turn in turns[::2])
        expected_rows.append(
            {"agent": name, "case": case["id"], "hard": case["hard"], "tokens": token_count, "turns": len(turns)}
            | scores
        )
    evaluation.log.path.write_bytes(encode_json_lines(dialogues))
    evaluation.get_rating_log(judge_key).path.write_bytes(encode_json_lines(ratings))
    return pd.DataFrame(expected_rows)


def write_repeated_run(source: RunDirectory, path: Path, node_count: int) -> None:
    """Writes a run that repeats the batches of `source` until it has about `node_count` nodes."""
    manifest: Any = source.read_manifest()
    metrics = source.metrics()
    records = [{kind: source.read_records(line["batch"], kind) for kind in RecordKind} for line in metrics]
    batch_count = math.ceil(node_count * len(metrics) / sum(line["nodes"] for line in metrics))

    def renumber_record(record: JsonObject, batch: int) -> Any:
        prefix = f"{batch + 1}000"  # A call's id starts with its dialogue's index, so both get this prefix.
        changes = {"batch": batch, "dialogue": int(f"{prefix}{record['dialogue']}")}
        return record | changes | ({"id": prefix + record["id"]} if "id" in record else {})

    with RunWriter(path) as writer:
        identity: Any = {key: manifest[key] for key in ("revisions", "hashes", "settings")}
        description: Any = {key: manifest[key] for key in ("names", "templates")}
        writer.open_run(identity, description, None, {})
        for batch in range(batch_count):
            index = batch % len(metrics)
            kinds = {str(kind): [renumber_record(row, batch) for row in rows] for kind, rows in records[index].items()}
            writer.commit_batch(BatchRecords(metrics[index] | {"batch": batch, "updates": batch + 1}, **kinds), {})
        writer.wait_for_commit()


def time_report(label: str, path: Path, output_directory: Path) -> None:
    """Runs `tact report` on `path`, and prints its wall time and the page's size."""
    start_time = time.perf_counter()
    program = Path(sys.executable).with_name("tact")
    subprocess.run([program, "report", path, "--out", output_directory], check=True, stdout=subprocess.DEVNULL)
    page = output_directory / "report.html"
    print(f"{label}: {time.perf_counter() - start_time:.1f} s. {page} has {page.stat().st_size / 1e6:.0f} MB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", help="any TACT run, such as the quickstart's")
    parser.add_argument("--out", type=Path, default=Path("runs/report_benchmark"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        for method in range(8):
            write_evaluation(Path(directory, "evaluations", str(method)), f"method{method}", 450)
        time_report("8 methods of 450 cases", Path(directory, "evaluations"), options.out / "methods")
        write_repeated_run(RunDirectory(options.run_dir), Path(directory, "run"), 7000)
        time_report("A run of 7,000 nodes", Path(directory, "run"), options.out / "run")
