"""Times every command on a small and a large input, with tiny models so that overheads dominate."""

import contextlib
import dataclasses
import http.server
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Collection, Generator
from pathlib import Path

from benchmarks.tiny_models import HARDWARE, TinyModels
from tact_jax.cli.compare import EXIT_STATUSES
from tact_jax.data.sources import load_scenarios
from tact_jax.evaluation.agent import Agent
from tact_jax.evaluation.benchmarks.sotopia import DIMENSIONS
from tact_jax.utils.storage import encode_json_lines


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputSize:
    """The size of each command's input."""

    row_count: int
    batch_count: int
    dialogues_per_batch: int
    case_count: int
    node_count: int
    turn_count: int


SMALL = InputSize(row_count=20, batch_count=1, dialogues_per_batch=4, case_count=8, node_count=3, turn_count=4)
LARGE = InputSize(
    row_count=100_000, batch_count=10, dialogues_per_batch=16, case_count=160, node_count=30, turn_count=40
)


class _JudgeHandler(http.server.BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        scores = {name: ["Because.", 0] for name in DIMENSIONS}
        rating = json.dumps({"evaluations": {"agent_1": scores, "agent_2": scores}})
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": rating}}]}).encode())

    def log_message(self, format: str, *arguments: object) -> None:
        pass


class _JudgeServer(http.server.ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def serve_mock_judge() -> Generator[str]:
    """Yields MODEL@URL for a judge on loopback that returns a constant rating."""
    with _JudgeServer(("127.0.0.1", 0), _JudgeHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"mock@http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def time_command(*arguments: object, stdin: str = "", statuses: Collection[int] = (0,)) -> float:
    """Runs `tact` with `arguments`, and returns its wall time in seconds."""
    command = [str(Path(sys.executable).with_name("tact")), *map(str, arguments)]
    start_time = time.perf_counter()
    process = subprocess.run(command, input=stdin, capture_output=True, text=True)
    if process.returncode not in statuses or "Traceback" in process.stderr:
        raise SystemExit(process.stdout + process.stderr)
    return time.perf_counter() - start_time


def time_agent_turn(run_directory: Path, turn_count: int) -> float:
    """Returns the mean seconds of `Agent.act` in a second dialogue. The first one compiles."""
    agent = Agent.load(str(run_directory), hardware=HARDWARE)
    for scenario in load_scenarios("builtin")[:2]:
        dialogue = agent.start(scenario, turn_count)
        start_time = time.perf_counter()
        while not dialogue.end_reasons:
            dialogue = agent.hear(agent.act(dialogue), "Go on.")
    return 2 * (time.perf_counter() - start_time) / turn_count


def time_commands(models: TinyModels, judge: str, directory: Path, size: InputSize) -> dict[str, float]:
    """Returns the seconds of each command. Later commands read the outputs of earlier ones in `directory`."""
    table = directory / "table.jsonl"
    train_table = directory / "train.csv"
    panel = directory / "heldout.csv"
    run = directory / "run"
    directory.mkdir()
    rows = (
        {"scenario": f"Sale {index}.", "goal_a": "Sell it.", "goal_b": "Buy it."} for index in range(size.row_count)
    )
    table.write_bytes(encode_json_lines(rows))
    gin_flags = [f"--gin_file={models.write_gin_file()}", "--gin_bindings=MAX_TURNS=8"]
    judge_flag = f"--judge={judge}"
    train_command = [
        "train",
        *gin_flags,
        f"--scenarios={train_table}",
        f"--max_updates={size.batch_count}",
        f"--gin_bindings=DIALOGUES_PER_BATCH={size.dialogues_per_batch}",
    ]
    panel_flags = [f"--panel={panel}", f"--max_cases={size.case_count}"]
    local_judge = models.make_random_model("qwen3_5")
    seed_runs = directory / "seeds"
    return {
        "--help": time_command("train", "--help"),
        "data check": time_command("data", "check", table),
        "data split": time_command("data", "split", table, train_table, panel, "--heldout=0.4"),
        "plan": time_command("plan", "--gin_file=paper.gin", "--machine=v6e-16"),
        "train": time_command(*train_command, f"--run_dir={run}"),
        **{
            f"train, {name}": time_command(*train_command, f"--run_dir={directory / name}", f"--tracker={name}")
            for name in ("trackio", "wandb")
        },
        "train, 2 seeds": time_command(*train_command, f"--run_dir={seed_runs}", "--seeds=0,1"),
        "evaluate": time_command("evaluate", run, *gin_flags, *panel_flags),
        "evaluate, 2 seeds": time_command("evaluate", seed_runs, *gin_flags, *panel_flags),
        "judge, local": time_command("judge", seed_runs / "seed_0", *gin_flags, f"--judge={local_judge}"),
        "report, 2 seeds": time_command("report", seed_runs),
        "judge": time_command("judge", run, judge_flag),
        "report": time_command("report", run),
        "compare": time_command("compare", run, *gin_flags, judge_flag, *panel_flags, statuses=EXIT_STATUSES.values()),
        "audit": time_command("audit", run, *gin_flags),
        "diagnose": time_command(
            "diagnose", run, *gin_flags, judge_flag, f"--nodes={size.node_count}", "--gap_nodes=0"
        ),
        "export": time_command("export", run, directory / "agent"),
        "chat": time_command(
            "chat", run, *gin_flags, f"--max_turns={size.turn_count}", stdin="Go on.\n" * size.turn_count
        ),
        "Agent.act, a turn": time_agent_turn(run, size.turn_count),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, serve_mock_judge() as judge:
        models = TinyModels(Path(directory))
        for name in ("TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL", "TRACKIO_WEBHOOK_URL"):
            os.environ.pop(name, None)
        os.environ |= dict.fromkeys(("TRACKIO_DIR", "WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), directory)
        os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
        for name, size in {"compiling": SMALL, "small": SMALL, "large": LARGE}.items():
            seconds = time_commands(models, judge, Path(directory, name), size)
            print(name, json.dumps({command: round(value, 2) for command, value in seconds.items()}), flush=True)


if __name__ == "__main__":
    main()
