"""Serializes and compares the settings that determine a run's or an evaluation's results."""

import dataclasses
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from tact_jax.dialogue.environment import Rules
from tact_jax.errors import UserError
from tact_jax.runs.schema import JsonObject, RunIdentity, TrainingRecord


def flatten_mapping(mapping: Mapping[str, Any], separator: str) -> Iterator[tuple[str, Any]]:
    """Yields each leaf of a nested mapping, with its keys joined by `separator`."""
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            for nested_key, leaf in flatten_mapping(value, separator):
                yield f"{key}{separator}{nested_key}", leaf
        else:
            yield key, value


def format_config_diff(
    stored: Mapping[str, Any], current: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
) -> str:
    """Returns one line for each leaf that differs below the top-level keys of `current`, or "" if none does.

    `defaults` supplies the settings that did not exist when `stored` was written.
    """
    old_values = dict(flatten_mapping(defaults or {}, "."))
    old_values.update(flatten_mapping({key: stored.get(key) for key in current}, "."))
    new_values = dict(flatten_mapping(current, "."))
    return "\n".join(
        f"  {name.removeprefix('settings.')}: was {old_values.get(name)!r}, is now {new_values.get(name)!r}"
        for name in old_values | new_values
        if old_values.get(name) != new_values.get(name)
    )


def get_qualified_name(code: Any) -> str:
    """Returns "MODULE:NAME" for a class, a function, or an instance's class."""
    definition = code if hasattr(code, "__qualname__") else type(code)
    return f"{definition.__module__}:{definition.__qualname__}"


def resolve_qualified_name(name: str) -> Any:
    """Returns the class or function that a stored record names. A record is data, so this imports nothing.

    The module must be one that the user's gin files, bindings or program have imported.
    """
    module_name, _, qualified_name = str(name).partition(":")
    if module_name not in sys.modules:
        raise UserError(
            f"The stored settings name {name}, and tact_jax imports no code that a file names. If you trust "
            f"{module_name}, pass the gin file that imports it, or --gin_bindings='import {module_name}'. "
            "In Python, import it first."
        )
    code = sys.modules[module_name]
    for attribute in qualified_name.split("."):
        code = inspect.getattr_static(code, attribute, None)
    is_standard_library = module_name.partition(".")[0] in sys.stdlib_module_names
    if not callable(code) or get_qualified_name(code) != name or is_standard_library:
        raise UserError(f"The stored settings name {name}, which is not a class or function of your own module.")
    return code


def serialize_rules(rules: Rules) -> JsonObject:
    """Returns the fields of `rules` and, for a subclass, its qualified name under "class"."""
    record = dataclasses.asdict(rules)
    if rules.partner_action_types is None:  # An evaluation's identity and its ratings' hashes cover this record.
        del record["partner_action_types"]
    if type(rules) is not Rules:
        record["class"] = get_qualified_name(type(rules))
    return record


def deserialize_rules(record: Mapping[str, Any]) -> Rules:
    """The inverse of `serialize_rules`. A subclass's module must already be imported."""
    rules_class = resolve_qualified_name(record["class"]) if "class" in record else Rules
    if not (isinstance(rules_class, type) and issubclass(rules_class, Rules)):
        raise UserError(f"{record['class']} is not a subclass of Rules.")
    return rules_class(**{name: value for name, value in record.items() if name != "class"})


def is_chat_agent(record: TrainingRecord) -> bool:
    """Whether a run or an export was trained under ChatRules or a subclass, whose module need not be imported."""
    return "end_marker" in record["settings"]["rules"]


def is_endpoint_role(identity: RunIdentity, role: str) -> bool:
    """Whether the run's "teacher" or "partner" is served by an endpoint."""
    return identity["revisions"].get(role, "").startswith("endpoint:")
