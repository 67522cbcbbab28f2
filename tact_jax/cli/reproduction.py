"""The steps of `tact reproduce`. Each runs the code of the ordinary command, which skips finished work."""

import dataclasses
import gc
from collections.abc import Iterable, Mapping, Sequence

from tact_jax.cli import evaluate, gin_config, judge, progress, summary
from tact_jax.cli.terminal import print_tables
from tact_jax.data.sources import load_scenarios
from tact_jax.errors import UserError
from tact_jax.evaluation.config import SELF, EvalConfig, Hardware
from tact_jax.evaluation.store import Evaluation
from tact_jax.inference.endpoint import Endpoint
from tact_jax.inference.request_executor import require_api_key
from tact_jax.report.report import report
from tact_jax.report.tables import format_markdown
from tact_jax.runs.agents import AgentCheckpoint
from tact_jax.studies import paper_tables
from tact_jax.studies.paper_tables import LLAMA, UNTRAINED_METHODS, EvaluationSpec, Reproduction
from tact_jax.training.config import TrainConfig
from tact_jax.training.loop import train
from tact_jax.utils.storage import resolve_path, write_atomically

_PREREQUISITES = {"sft_sdpo": "sft"}  # Method -> the method whose run it starts from.
_METHODS_WITHOUT_GIN_FILE = ("tact", "initial")


class Reproducer:
    """Runs the paper's tables in one output directory, so that they share runs, dialogues and ratings."""

    def __init__(
        self, *, gin_files: Sequence[str], gin_bindings: Sequence[str], judges: Sequence[str], out: str, dry_run: bool
    ) -> None:
        self._gin_files = gin_files
        self._gin_bindings = gin_bindings
        self._output_directory = resolve_path(out)
        self._dry_run = dry_run
        self._base_config, _ = gin_config.read_train_config(gin_files, gin_bindings, {})
        gin_config.parse_config(gin_files, gin_bindings, models=judges)
        self._settings = gin_config.build_configurable(Reproduction)
        self._hardware = gin_config.build_configurable(Hardware)
        self._judges = [
            dataclasses.replace(config, model=config.model or self._base_config.teacher)
            for config in gin_config.read_judges(judges)
        ]
        self._trained_methods: set[str] = set()

    def reproduce_table(self, table_number: int) -> bool:
        """Trains, evaluates, judges and reports. Returns whether every dialogue was played and rated."""
        specs = paper_tables.get_evaluation_specs(table_number)
        training = {method: self._read_train_config(method) for method in _list_training_methods(specs)}
        eval_configs = {spec: self._read_eval_config(spec) for spec in specs}
        if not self._dry_run:
            self._validate_inputs([config for config, _ in training.values()], eval_configs)

        for method, (train_config, config_text) in training.items():
            if self._start_step(table_number, f"train {method} in {self._output_directory / method}"):
                self._train_method(method, train_config, config_text)
        evaluations = {}
        is_complete = True
        for spec, config in eval_configs.items():
            directory = self._output_directory / "evaluations" / spec.directory_name
            description = f"evaluate {spec.method} on {config.panel} with {spec.partner} in {directory}"
            if self._start_step(table_number, description):
                evaluations[spec], is_played = evaluate.run_evaluation(config, directory, spec.method)
                is_complete &= is_played
        models = (config.model for config in self._judges)
        judge_names = ", ".join(model.model if isinstance(model, Endpoint) else str(model) for model in models)
        if self._start_step(table_number, f"judge {len(specs)} evaluations with {judge_names}"):
            _, is_rated = judge.run_judges(list(evaluations.values()), self._judges, self._hardware)
            is_complete &= is_rated
        if self._start_step(table_number, f"report in {self._output_directory / f'table{table_number}'}"):
            Evaluation.write_derived_files(lambda: self._write_report(table_number, training.keys(), evaluations))
        return is_complete

    def _start_step(self, table_number: int, description: str) -> bool:
        """Prints `description`, frees the previous step's weights, and returns whether to run the step."""
        print(f"Table {table_number}: {description}", flush=True)
        if self._dry_run:
            return False
        gc.collect()
        gc.freeze()  # The survivors are modules and JAX's caches. Each later collection would traverse them again.
        return True

    def _train_method(self, method: str, config: TrainConfig, config_text: str) -> None:
        if method in self._trained_methods:
            return
        with progress.ProgressCallback(config) as callback:
            result = train(config, self._output_directory / method, callback, config_text)
        if not result.succeeded:
            summary.print_summary(result)
            raise UserError(f"Training {method} failed; see the summary above.")
        self._trained_methods.add(method)

    def _validate_inputs(
        self, train_configs: Sequence[TrainConfig], eval_configs: Mapping[EvaluationSpec, EvalConfig]
    ) -> None:
        """Checks the API keys, and fetches each data set and each model's config and tokenizer, but no base weights."""
        for judge_config in self._judges:
            if isinstance(judge_config.model, Endpoint):
                require_api_key(judge_config.model)
        panels = [config.panel for config in eval_configs.values()]
        panels += [config.development.panel for config in train_configs if config.development.panel]
        for panel in dict.fromkeys(panels):
            load_scenarios(panel)
        for config in {(config.scenarios, config.conversations): config for config in train_configs}.values():
            config.data_source.load_items(config)
        models = [
            (config.agent, config.base) for spec, config in eval_configs.items() if spec.method in UNTRAINED_METHODS
        ]
        models += [(config.partner, None) for config in eval_configs.values() if config.partner != SELF]
        models += [(name, None) for config in train_configs for name in (config.student, config.teacher)]
        models += [(config.model, None) for config in self._judges if config.model]
        for name, base in dict.fromkeys((name, base) for name, base in models if isinstance(name, str)):
            AgentCheckpoint.from_name(name, base=base)

    def _get_gin_files(self, method: str) -> list[str]:
        if method in _METHODS_WITHOUT_GIN_FILE:
            return list(self._gin_files)
        return [*self._gin_files, str(gin_config.BUILTIN_GIN_DIRECTORY / "methods" / f"{method}.gin")]

    def _read_train_config(self, method: str) -> tuple[TrainConfig, str]:
        conversations = {"sft": self._settings.demonstrations, "sft_sdpo": self._settings.preferences}
        flags = {"TrainConfig.conversations": conversations.get(method)}
        if prerequisite := _PREREQUISITES.get(method):
            flags["TrainConfig.start_from"] = str(self._output_directory / prerequisite)
        return gin_config.read_train_config(self._get_gin_files(method), self._gin_bindings, flags)

    def _read_eval_config(self, spec: EvaluationSpec) -> EvalConfig:
        gin_config.parse_config(self._get_gin_files(spec.method), self._gin_bindings)
        student = self._base_config.student
        agent: str | None = str(self._output_directory / spec.method)
        if spec.method in UNTRAINED_METHODS:
            agent = self._settings.sotopia_rl if spec.method == "sotopia_rl" else student
        return gin_config.build_configurable(  # An override of None keeps the gin value.
            EvalConfig,
            agent=agent,
            partner={LLAMA: self._settings.llama, SELF: SELF}.get(spec.partner, student),
            constrain_partner=True if spec.partner == LLAMA else None,
            panel=self._settings.get_panel(spec.benchmark),
        )

    def _write_report(
        self, table_number: int, methods: Iterable[str], evaluations: Mapping[EvaluationSpec, Evaluation]
    ) -> None:
        directory = self._output_directory / f"table{table_number}"
        specs = {evaluation.path: spec for spec, evaluation in evaluations.items()}
        result = report([*specs, *(self._output_directory / method for method in methods)], directory)
        comparisons = [  # A run directory may also contain evaluations that the user added.
            comparison
            for comparison in result.comparisons
            if all(entry.evaluation.path in specs for entry in comparison.entries)
        ]
        tables = paper_tables.make_paper_tables(table_number, comparisons, specs)
        write_atomically(directory / "beside_the_paper.md", format_markdown(tables).encode())
        print_tables(tables)
        print(f"\nIntervals and dialogues are in {result.page}")


def _list_training_methods(specs: Iterable[EvaluationSpec]) -> list[str]:
    """Returns the methods to train for `specs`, each after its prerequisite."""
    methods = (method for spec in specs for method in (_PREREQUISITES.get(spec.method), spec.method))
    return list(dict.fromkeys(method for method in methods if method and method not in UNTRAINED_METHODS))
