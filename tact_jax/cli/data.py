"""Create, generate, check, show and split scenario tables, or download the benchmarks."""

import argparse
import collections
import contextlib
import itertools
import shlex
from pathlib import Path
from typing import Any

from tact_jax.cli import arguments
from tact_jax.errors import UserError

EXAMPLE = "tact data generate cases.xlsx --from=shop.txt --model=HuggingFaceTB/SmolLM2-1.7B-Instruct --count=40"
_SOURCE_HELP = "a table, a directory or a built-in name"
_NEW_FILE_HELP = "a new .csv, .tsv, .xlsx, .json, .jsonl or .yaml file"
_TURN_PLACEHOLDER = "..."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds one subcommand for each action. The default action is `list`."""
    parser.set_defaults(run_action=_list_datasets)
    actions = parser.add_subparsers(dest="action")
    actions.add_parser("list", help="show the built-in names, and which are in the cache (the default)")

    download = actions.add_parser("download", help="fetch and build datasets now, instead of on first use")
    download.set_defaults(run_action=_download_datasets)
    download.add_argument("names", nargs="*", metavar="NAME", help="default: all")

    starter = actions.add_parser("starter", help="write a table with a few example rows")
    starter.set_defaults(run_action=_write_starter_table)
    starter.add_argument("file", type=_parse_path, metavar="FILE", help=_NEW_FILE_HELP)

    generate = actions.add_parser(
        "generate", help="have a model write a table of support scenarios", epilog=f"example: {EXAMPLE}"
    )
    generate.set_defaults(run_action=_generate_table)
    generate.add_argument("file", type=_parse_path, metavar="OUT", help=_NEW_FILE_HELP)
    source_help = "a description of the business and its agent, or transcripts in a file or a directory"
    generate.add_argument("--from", dest="source", type=_parse_path, required=True, metavar="FILE", help=source_help)
    generate.add_argument("--model", required=True, metavar="MODEL", help=arguments.MODEL_HELP)
    generate.add_argument("--count", type=int, default=40, metavar="N", help="default: %(default)s")
    generate.add_argument("--seed", type=int, default=0, metavar="N", help="default: %(default)s")
    arguments.add_gin_arguments(generate)

    check = actions.add_parser("check", help="count the scenarios, and find those that are in an evaluation panel")
    check.set_defaults(run_action=_check_table)
    check.add_argument("file", metavar="FILE", help=_SOURCE_HELP)

    show = actions.add_parser("show", help="print the messages that each seat receives in training")
    show.set_defaults(run_action=_show_prompts)
    show.add_argument("file", metavar="FILE", help=_SOURCE_HELP)
    show.add_argument("--id", help="the scenario's id; default: the first scenario")
    show.add_argument("--system_prompt", metavar="FILE", help="as in tact train")
    show.add_argument("--partner_system_prompt", metavar="FILE", help="as in tact train")
    arguments.add_gin_arguments(show)

    split = actions.add_parser("split", help="hold out some situations for evaluation")
    split.set_defaults(run_action=_split_table)
    split.add_argument("file", metavar="FILE", help=_SOURCE_HELP)
    split.add_argument("train_file", type=_parse_path, metavar="TRAIN_FILE", help=_NEW_FILE_HELP)
    split.add_argument("heldout_file", type=_parse_path, metavar="HELDOUT_FILE", help=_NEW_FILE_HELP)
    heldout_help = "a number of scenarios, or a share such as 0.1 or 10%%; default: %(default)s"
    split.add_argument("--heldout", type=_parse_count_or_share, default=0.2, metavar="N_OR_SHARE", help=heldout_help)
    split.add_argument("--seed", type=int, default=0, metavar="N", help="default: %(default)s")

    for table_parser in (check, show, split):
        add_column_argument(table_parser)


def add_column_argument(parser: argparse.ArgumentParser) -> None:
    """Adds the repeatable `--column=NAME=HEADER`, whose values are collected in the dict `options.columns`."""
    column_help = "read a table's column HEADER as NAME, as in --column=scenario=Situation; may be repeated"
    parser.add_argument(
        "--column", dest="columns", action=_AddColumn, default={}, metavar="NAME=HEADER", help=column_help
    )


class _AddColumn(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        name, _, heading = values.partition("=")
        if not (name.strip() and heading.strip()):
            raise argparse.ArgumentError(self, f"expected NAME=HEADER, such as scenario=Situation, not {values!r}")
        if name in namespace.columns:
            raise argparse.ArgumentError(self, f"{name} is mapped twice")
        namespace.columns = namespace.columns | {name: heading}


def run(options: argparse.Namespace) -> int:
    """Runs the selected action, and returns the exit status."""
    return options.run_action(options) or 0


def _parse_path(text: str) -> Path:
    return Path(text).expanduser()


def _parse_count_or_share(text: str) -> float:
    if text.isdecimal() and int(text):
        return int(text)
    with contextlib.suppress(ValueError):
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        if 0 < share < 1:
            return share
    raise argparse.ArgumentTypeError(f"expected a count such as 20, or a share such as 0.2 or 20%, not {text!r}")


def _write_starter_table(options: argparse.Namespace) -> None:
    from tact_jax.data.saving import save_scenarios
    from tact_jax.data.sources import load_scenarios

    # One example of each category. A built-in id starts with its category, as in `negotiation-used-bicycle`.
    unswapped = (scenario for scenario in load_scenarios("builtin") if scenario.id == scenario.source_id)
    examples = {scenario.id.partition("-")[0]: scenario for scenario in unswapped}
    save_scenarios([(options.file, list(examples.values()))])
    print(
        f"Wrote {len(examples)} model-written examples to {options.file}. Only scenario, goal_a and goal_b are needed."
    )
    print(f"Replace them with your scenarios, then run: tact data check {shlex.quote(str(options.file))}")


def _generate_table(options: argparse.Namespace) -> int:
    """Returns 1 if there are fewer than `--count` scenarios. They are saved even after an error or an interrupt."""
    from tact_jax.data.generation.generator import MAX_COUNT, ScenarioGenerator
    from tact_jax.data.generation.source import read_generation_source
    from tact_jax.data.saving import save_scenarios, validate_output_paths

    if not 1 <= options.count <= MAX_COUNT:
        raise UserError(f"--count must be between 1 and {MAX_COUNT:,}, not {options.count}.")
    validate_output_paths([options.file])
    source = read_generation_source(options.source, options.seed)

    from tact_jax.cli import gin_config
    from tact_jax.cli.terminal import show_progress_bar
    from tact_jax.inference.endpoint import Endpoint
    from tact_jax.inference.hardware import Hardware
    from tact_jax.inference.model_pool import ModelPool
    from tact_jax.inference.model_spec import find_model, get_model_name
    from tact_jax.inference.request_executor import RequestExecutor
    from tact_jax.utils import event_loop

    gin_config.parse_config(options.gin_file, options.gin_bindings, models=[options.model])
    spec = find_model(gin_config.resolve_model(options.model) or options.model)
    pool = ModelPool(gin_config.build_configurable(Hardware))
    input_name = f"{len(source.transcripts):,} transcripts" if source.transcripts else "the description"
    print(f"Writing {options.count:,} scenarios from {input_name} in {options.source}.", flush=True)
    with RequestExecutor() as executor:
        generator = ScenarioGenerator(
            source,
            pool.acquire_model(spec, executor),
            model_name=get_model_name(spec),
            constrain_output=not isinstance(spec, Endpoint),
            seed=options.seed,
        )
        is_interrupted = True
        try:
            with show_progress_bar("Scenarios") as progress:
                event_loop.run(generator.generate_scenarios(options.count, progress), pool.get_backends(executor))
            is_interrupted = executor.is_stopped
        finally:
            if generator.scenarios:
                path = _find_partial_path(options.file) if is_interrupted else options.file
                save_scenarios([(path, generator.scenarios)])
                print(f"Wrote {len(generator.scenarios):,} model-written scenarios to {path}.")
    if rejections := [f"{count:,} {reason}" for reason, count in generator.rejection_counts.most_common()]:
        print(f"Discarded: {', '.join(rejections)}.")
    if len(generator.scenarios) < options.count:
        print(f"Only {len(generator.scenarios):,} of {options.count:,} were usable. Try a larger model or more detail.")
        return 1
    train_path, heldout_path = (options.file.with_stem(f"{options.file.stem}_{part}") for part in ("train", "heldout"))
    split_command = shlex.join(["tact", "data", "split", str(options.file), str(train_path), str(heldout_path)])
    print(f"Review them, then hold out cases for `tact compare`: {split_command}")
    return 0


def _find_partial_path(path: Path) -> Path:
    """Returns an unused name for an interrupted table, so that the same command can be rerun."""
    candidates = (path.with_stem(f"{path.stem}_partial_{number}") for number in itertools.count(1))
    return next(candidate for candidate in candidates if not candidate.exists())


def _check_table(options: argparse.Namespace) -> None:
    from tact_jax.data.sources import find_evaluation_scenarios, load_scenarios
    from tact_jax.data.split import compute_situation_key
    from tact_jax.dialogue.scenario import A, B

    scenarios = load_scenarios(options.file, options.columns)
    print(f"Scenarios: {len(scenarios):,}")
    print(f"Situations: {len(set(map(compute_situation_key, scenarios))):,}")
    for field in ("background", "secret"):
        count_a = sum(bool(getattr(scenario.roles[A], field)) for scenario in scenarios)
        count_b = sum(bool(getattr(scenario.roles[B], field)) for scenario in scenarios)
        print(f"With a {field}: {count_a:,} for seat A, {count_b:,} for seat B")
    print(f"With an opening message: {sum(bool(scenario.opening_message) for scenario in scenarios):,}")
    if metadata_keys := list(scenarios[0].metadata):
        print(f"Metadata, which the default prompts do not show: {', '.join(metadata_keys)}")
    ids_by_panel = collections.defaultdict(list)
    for scenario, panel in find_evaluation_scenarios(scenarios):
        ids_by_panel[panel].append(scenario.id)
    for panel, ids in ids_by_panel.items():
        print(f"In the evaluation panel {panel}: {len(ids):,}, such as {ids[0]!r}. Training rejects them.")
    if not ids_by_panel:
        print("None is in the evaluation panels builtin_heldout, builtin_test, sotopia_all and sotopia_hard.")


def _show_prompts(options: argparse.Namespace) -> None:
    from tact_jax.data.sources import load_scenarios
    from tact_jax.dialogue.actions import Action
    from tact_jax.dialogue.environment import Dialogue, Rules
    from tact_jax.dialogue.prompts import Prompts
    from tact_jax.dialogue.scenario import SOTOPIA
    from tact_jax.utils.escaping import escape_control_characters

    scenarios = {scenario.id: scenario for scenario in load_scenarios(options.file, options.columns)}
    scenario = scenarios.get(options.id or next(iter(scenarios)))
    if not scenario:
        raise UserError(f"{options.file} has no id {options.id!r}. Its first ids are {list(scenarios)[:5]}.")
    if scenario.benchmark != SOTOPIA:
        raise UserError(
            f"{options.file} belongs to the benchmark {scenario.benchmark}, which is used only for evaluation "
            "and has no training prompts."
        )
    prompts = Prompts()
    rules = Rules()
    flags = {
        "Templates.system_prompt": options.system_prompt,
        "Templates.partner_system_prompt": options.partner_system_prompt,
    }
    if options.gin_file or options.gin_bindings or any(flags.values()):
        from tact_jax.cli import gin_config

        placeholder_models = {"TrainConfig.student": "unused", "TrainConfig.teacher": "unused"}
        config, _ = gin_config.read_train_config(options.gin_file, options.gin_bindings, flags | placeholder_models)
        prompts = config.build_prompts()
        rules = config.rules

    start = Dialogue.start(scenario, rules)
    scenario_id = escape_control_characters(scenario.id)
    print(f"Scenario {scenario_id}, of {len(scenarios):,}. {_TURN_PLACEHOLDER!r} stands for a generated turn.")
    for dialogue in (start, start.with_action(Action("speak", _TURN_PLACEHOLDER))):
        seat = dialogue.active_seat
        name = escape_control_characters(scenario.roles[seat].name)
        for message in prompts.build_action_prompt(dialogue).messages:
            print(f"\n=== Seat {'AB'[seat]} ({name}), {message['role']} message ===")
            print(*map(escape_control_characters, message["content"].split("\n")), sep="\n")


def _split_table(options: argparse.Namespace) -> None:
    from tact_jax.data.saving import save_scenarios
    from tact_jax.data.sources import load_scenarios
    from tact_jax.data.split import split_scenarios

    train, heldout = split_scenarios(load_scenarios(options.file, options.columns), options.heldout, options.seed)
    save_scenarios([(options.train_file, train), (options.heldout_file, heldout)])
    print(f"To train on: {len(train):,} in {options.train_file}\nHeld out: {len(heldout):,} in {options.heldout_file}")


def _get_cache_paths() -> dict[str, Path]:
    """Maps the name of each downloadable panel and conversation file to its path in the cache directory."""
    from tact_jax.data import conversations, panels
    from tact_jax.data.datasets.downloads import FILES

    panel_names = (name for name, dataset in panels.get_panel_datasets().items() if dataset.cache_panels)
    paths = {name: panels.get_panel_path(name) for name in panel_names}
    return paths | {name: FILES[name].path for name in conversations.DATASET_NAMES}


def _list_datasets(options: argparse.Namespace) -> None:
    for name, path in _get_cache_paths().items():
        print(f"{name}: {path if path.exists() else 'not fetched yet'}")


def _download_datasets(options: argparse.Namespace) -> None:
    from tact_jax.data import conversations, panels

    paths = _get_cache_paths()
    if unknown_names := [name for name in options.names if name not in paths]:
        raise UserError(f"There is no data named {unknown_names[0]!r}. The names are {', '.join(paths)}.")
    for name in options.names or paths:
        if name in conversations.DATASET_NAMES:
            item_count = len(conversations.load_conversations(name, paired=name == conversations.SDPO_PREFERENCES))
        else:
            item_count = len(panels.load_panel(name))
        print(f"{name}: {item_count:,} in {paths[name]}", flush=True)
