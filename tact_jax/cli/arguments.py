"""Arguments that several commands share."""

import argparse

DEFAULT_JUDGE_HELP = "default: the run's teacher, or SmolLM3-3B if there is none or it is known to judge badly"
MODEL_HELP = (
    "a model id or directory, a preset (deepseek, deepseek_flash, kimi, glm), MODEL@openai, MODEL@vllm or MODEL@URL"
)


def add_gin_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the repeatable --gin_file and --gin_bindings."""
    file_help = "a config, such as quickstart.gin; later ones override earlier ones"
    parser.add_argument("--gin_file", action="append", default=[], metavar="FILE", help=file_help)
    binding_help = "overrides the files, such as MAX_TURNS=8"
    parser.add_argument("--gin_bindings", action="append", default=[], metavar="NAME=VALUE", help=binding_help)


def add_judge_argument(parser: argparse.ArgumentParser) -> None:
    """Adds the repeatable --judge."""
    judge_help = f"{MODEL_HELP}; may be repeated; {DEFAULT_JUDGE_HELP}"
    parser.add_argument("--judge", action="append", default=[], metavar="JUDGE", help=judge_help)


def add_step_argument(parser: argparse.ArgumentParser) -> None:
    """Adds --step, which selects a checkpoint of a run."""
    step_help = "the run's checkpoint after N updates, or `last`; default: the best in validation, else the last"
    parser.add_argument("--step", metavar="N", help=step_help)


def add_agent_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the positional AGENT, and the options that select its weights and prompts."""
    agent_help = "a run directory, an export, a PEFT adapter, a model or an endpoint; default: the gin files' student"
    parser.add_argument("agent", nargs="?", metavar="AGENT", help=agent_help)
    add_step_argument(parser)
    parser.add_argument("--base", metavar="NAME_OR_DIR", help="the base model of a run or an adapter, if it has moved")
    parser.add_argument("--concise", action="store_const", const=True, help="add the concise instruction")
    add_gin_arguments(parser)
