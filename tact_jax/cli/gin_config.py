"""Builds the library's config dataclasses from gin files, bindings and flags."""

import contextlib
import copy
import dataclasses
import difflib
import functools
import io
import os
import re
import sys
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gin
from tact_jax.dialogue.environment import ChatRules, Rules
from tact_jax.errors import UserError
from tact_jax.evaluation.config import AgentSense, EvalConfig, Hardware, JudgeConfig
from tact_jax.inference.endpoint import Endpoint, split_model_at_url
from tact_jax.method.settings import Specialist
from tact_jax.studies.continuations import Study
from tact_jax.studies.paper_tables import Reproduction
from tact_jax.training.config import TrainConfig
from tact_jax.utils.text_files import read_text

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the files inside the package; a checkout holds them beside it.
BUILTIN_GIN_DIRECTORY = _PACKAGE / "gin" if (_PACKAGE / "gin").is_dir() else _PACKAGE.parent / "gin"
PRESETS = sorted(path.stem for path in BUILTIN_GIN_DIRECTORY.glob("endpoints/*.gin"))
_CLASSES: tuple[Any, ...] = (
    *(TrainConfig, ChatRules, Specialist, EvalConfig, AgentSense, Hardware, JudgeConfig, Endpoint, Study, Reproduction),
    *(type(field.default) for field in dataclasses.fields(TrainConfig) if dataclasses.is_dataclass(field.default)),
)
_MACRO = re.compile(r"^(\w+) = ", re.MULTILINE)
_REDACTED_URL_SEGMENT = re.compile(r"/sha256-[0-9a-f]{16}(/|$)")  # See `Endpoint.redact_path`.
_MODEL_PARAMETERS = ("TrainConfig.teacher", "TrainConfig.partner", "Development.judge")  # Each may be an endpoint.
# Evaluation uses the value in TrainConfig, unless the one in EvalConfig is bound after base.gin.
_SHARED_FIELDS = ("rules", "templates", "constrain_json")
_EVALUATION_MAX_TOKENS = "evaluation/Sampling.max_tokens"
_include_stack: list[Path] = []


@functools.cache
def _register_classes() -> dict[type, Any]:
    # Gin can only append readers. Its first decodes with the locale, and its second imports directories as packages.
    gin.config._FILE_READERS[:] = [(_open_file, lambda name: True)]
    return {cls: gin.external_configurable(cls, module="tact") for cls in _CLASSES}


@contextlib.contextmanager
def _open_file(name: str) -> Iterator[io.StringIO]:
    """Searches the working directory, BUILTIN_GIN_DIRECTORY and `sys.path`; from a built-in file, only the second."""
    directories = [BUILTIN_GIN_DIRECTORY]
    if not (_include_stack and _include_stack[-1].is_relative_to(BUILTIN_GIN_DIRECTORY.resolve())):
        directories = [Path(), BUILTIN_GIN_DIRECTORY, BUILTIN_GIN_DIRECTORY.parent, *map(Path, sys.path)]
    candidates = (directory / os.path.expanduser(name) for directory in directories)
    if not (path := next(filter(os.path.isfile, candidates), None)):
        names = sorted(str(file.relative_to(BUILTIN_GIN_DIRECTORY)) for file in BUILTIN_GIN_DIRECTORY.rglob("*.gin"))
        includer = f", which {_include_stack[-1]} includes" if _include_stack else ""
        raise UserError(f"Unable to open file: {name}{includer}. The built-in files are {', '.join(names)}.")
    if path.resolve() in _include_stack:
        raise UserError(f"{path} includes itself: {' -> '.join(file.name for file in [*_include_stack, path])}.")
    file = io.StringIO(read_text(path))
    file.name = str(path)  # Gin puts it in error messages.
    _include_stack.append(path.resolve())
    try:
        yield file
    finally:
        _include_stack.pop()


def parse_config(
    files: Sequence[str],
    bindings: Sequence[str],
    flags: Mapping[str, object] | None = None,
    models: Sequence[str | None] = (),
    defaults: Sequence[str] = (),
) -> str:
    """Returns gin text that reproduces the result. The order is `defaults`, files, bindings, flags: later ones win.

    The presets that `models` name are read before the files.
    """
    _register_classes()
    gin.clear_config()
    gin.parse_config_file(str(BUILTIN_GIN_DIRECTORY / "base.gin"))
    macros = _MACRO.findall(gin.config_str())
    names = [f"{owner}.{field}" for owner in ("TrainConfig", "EvalConfig") for field in (*_SHARED_FIELDS, "sampling")]
    base_values = {name: get_binding(name) for name in names}
    presets = [f"endpoints/{name}.gin" for model in models if model and (name := model.rpartition("@")[2]) in PRESETS]
    with _convert_gin_errors():
        gin.parse_config(defaults)
        for file in (*(str(BUILTIN_GIN_DIRECTORY / preset) for preset in presets), *files):
            gin.parse_config_file(file)
        gin.parse_config(bindings)
        for name, value in (flags or {}).items():
            if value is not None:
                gin.bind_parameter(name, value)
        _validate_sections()
        _copy_bindings_to_evaluation(base_values)
        text: str = gin.config_str()
    for name in _MACRO.findall(text):
        if name not in macros and not re.search(rf"%{name}\b", text):
            raise UserError(f"Nothing uses the gin macro {name}.{_format_suggestion(name, macros)}")
    return text


def _validate_sections() -> None:
    """A field that holds a config class needs a call: `@Rules` without parentheses binds the class itself."""
    for cls in _CLASSES:
        for field in (field for field in dataclasses.fields(cls) if dataclasses.is_dataclass(field.default)):
            value = get_binding(name := f"{cls.__name__}.{field.name}")
            if value is not None and not getattr(value, "evaluate", False):
                raise UserError(f"{name} must be a call such as @{type(field.default).__name__}(), not {value!r}.")


def _copy_bindings_to_evaluation(base_values: Mapping[str, Any]) -> None:
    """A model is then evaluated as a run trained with the same files would be (see `EvalConfig.for_agent`)."""
    rebound = {name for name, value in base_values.items() if get_binding(name) is not value}
    for field in _SHARED_FIELDS:
        if f"TrainConfig.{field}" in rebound and f"EvalConfig.{field}" not in rebound:
            gin.bind_parameter(f"EvalConfig.{field}", get_binding(f"TrainConfig.{field}"))
    if "TrainConfig.sampling" in rebound and not get_binding(_EVALUATION_MAX_TOKENS):
        sampling = copy.deepcopy(get_binding("TrainConfig.sampling"))  # Gin evaluates a reference when it is copied.
        gin.bind_parameter(_EVALUATION_MAX_TOKENS, sampling.max_tokens)


def build_configurable[Config](cls: type[Config], **overrides: Any) -> Config:
    """Builds `cls` from the parsed bindings. An override of None is ignored."""
    arguments = {name: value for name, value in overrides.items() if value is not None}
    with _convert_gin_errors():
        config: Config = _register_classes()[cls](**arguments)
    return config


def get_binding(name: str) -> Any:
    """Returns the value that is bound to `name`, or None."""
    try:
        return gin.query_parameter(name)
    except ValueError:
        return None


def resolve_model(name: str | None) -> str | Endpoint | None:
    """`PRESET`, `MODEL@PRESET` and `MODEL@URL` are endpoints. Anything else is a local model."""
    if name is None or Path(name).expanduser().exists():
        return name
    if parts := split_model_at_url(name):
        if _REDACTED_URL_SEGMENT.search(parts[1]):
            raise UserError(f"The run stores only a hash of part of the URL in {name}. Pass that MODEL@URL in full.")
        return build_configurable(Endpoint, model=parts[0], base_url=parts[1])
    model, _, scope = name.rpartition("@")
    if not (scope.isidentifier() and get_binding(f"{scope}/Endpoint.base_url")):
        return name
    with gin.config_scope(scope):
        return build_configurable(Endpoint, model=model or None)


def read_train_config(
    files: Sequence[str], bindings: Sequence[str], flags: Mapping[str, object]
) -> tuple[TrainConfig, str]:
    """Returns the config, and gin text that reproduces it. `flags` maps binding names to values, or to None."""
    model_flags = [flags[name] for name in _MODEL_PARAMETERS if flags.get(name)]
    text = parse_config(files, bindings, flags, models=list(map(str, model_flags)))
    if not _has_bound_models():
        raise UserError("Name the models: pass --gin_file=quickstart.gin, or --student and --teacher.")
    endpoints = {}
    for name in _MODEL_PARAMETERS:
        with _convert_gin_errors():
            value = copy.deepcopy(get_binding(name))  # Evaluates a macro.
        if isinstance(value, str) and isinstance(model := resolve_model(value), Endpoint):
            endpoints[name] = model
            gin.bind_parameter(name, model.redact_path(value))
            text = gin.config_str()
    for name, endpoint in endpoints.items():
        gin.bind_parameter(name, endpoint)
    return build_configurable(TrainConfig), text


def has_model_bindings(bindings: Sequence[str], flags: Mapping[str, object]) -> bool:
    """Returns whether `bindings` and `flags` name a student and a teacher without any gin file."""
    parse_config([], bindings, flags)
    return _has_bound_models()


def _has_bound_models() -> bool:
    return bool(get_binding("TrainConfig.student") and get_binding("TrainConfig.teacher"))


def read_eval_config(
    files: Sequence[str], bindings: Sequence[str], agent: str | None, partner: str | None = None, **overrides: Any
) -> EvalConfig:
    """Returns the config to evaluate `agent` with. The files override the settings that it was trained with."""
    parse_config(files, bindings, models=(agent, partner))
    model = resolve_model(agent)
    if model is None and get_binding("EvalConfig.agent"):
        model = build_configurable(EvalConfig).agent
    model = model or get_binding("TrainConfig.student")
    if not model:
        raise UserError("Name the agent: a run directory, an adapter, a model or an endpoint.")
    trained = EvalConfig.for_agent(model)
    defaults = {
        "CONSTRAIN_JSON": trained.constrain_json,
        "MAX_TURNS": trained.rules.max_turns,
        "Sampling.max_tokens": trained.sampling.max_tokens,
        **{f"Rules.{name}": getattr(trained.rules, name) for name in vars(Rules()) if name != "max_turns"},
        **{f"Templates.{use}": template for use, template in vars(trained.templates).items()},
    }
    if isinstance(trained.rules, ChatRules):
        defaults["ChatRules.end_marker"] = trained.rules.end_marker
    if trained.columns:
        defaults["EvalConfig.columns"] = trained.columns
    default_bindings = [f"{name} = {value!r}" for name, value in defaults.items()]
    parse_config(files, bindings, models=(agent, partner), defaults=default_bindings)
    if partner is None and not get_binding("EvalConfig.partner"):  # The run's frozen partner, if it had one.
        stored = trained.partner
        partner = f"{stored.model}@{stored.base_url}" if isinstance(stored, Endpoint) else stored
    config = build_configurable(EvalConfig, agent=model, partner=resolve_model(partner), **overrides)
    if type(config.rules) is Rules:  # Keeps the run's subclass of Rules, with the bound values of the base fields.
        config = dataclasses.replace(config, rules=dataclasses.replace(trained.rules, **vars(config.rules)))
    return config


def read_judges(names: Sequence[str]) -> list[JudgeConfig]:
    """Returns one config for each name, or the default judge. Call `parse_config(models=names)` first."""
    if not names:
        return [build_configurable(JudgeConfig)]
    return [build_configurable(JudgeConfig, model=resolve_model(name)) for name in names]


@contextlib.contextmanager
def _convert_gin_errors() -> Iterator[None]:
    """Turns gin's errors into a UserError."""
    try:
        yield
    except UserError as error:
        raise UserError(str(error).splitlines()[0]) from None  # Gin appends the call stack of configurables.
    except RecursionError:
        raise UserError("Bad gin setting: a macro or a reference refers to itself, or is nested too deeply.") from None
    except (ValueError, SyntaxError, TypeError, AttributeError, ImportError, tokenize.TokenError) as error:
        if macro := re.search(r"(?s)^macro\(\) missing.*?in scope '(.*?)'", str(error)):
            raise UserError(f"Nothing defines the gin macro %{macro[1]}.") from None
        names = [f"{cls.__name__}.{field.name}" for cls in _CLASSES for field in dataclasses.fields(cls)]
        setting = re.search(r"^\s*(?:\w+/)?(\w+\.\w+)\s*=", str(error), re.MULTILINE)
        hint = _format_suggestion(setting[1], names) if setting and setting[1] not in names else ""
        # The value of a misspelled key setting may be the API key.
        message = re.sub(r"(?im)(\.\w*(?:key|secret|password)\w*\s*=).*$", r"\1 ...", str(error))
        raise UserError(f"Bad gin setting: {message}{hint}") from None


def _format_suggestion(name: str, known: Sequence[str]) -> str:
    by_lower_case = {known_name.lower(): known_name for known_name in known}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[matches[0]]}?" if matches else ""
