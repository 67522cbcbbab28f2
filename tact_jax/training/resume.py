"""Keeps a resumed run on the defaults and built-in prompts that it started with."""

import dataclasses
from typing import Any

from tact_jax.dialogue.prompts import make_inline_template
from tact_jax.engine.pretrained import PretrainedModel
from tact_jax.runs.schema import JsonObject, Manifest
from tact_jax.training.config import IMPLIED_METHOD_SETTINGS, IMPLIED_SETTINGS, TrainConfig
from tact_jax.training.inputs import Inputs
from tact_jax.utils.hashing import hash_text

# The SHA-256 of each earlier text of a built-in template, and the template's name.
_TEMPLATE_VERSIONS = {
    "1c4d796b874692f4d45127cc393fde912b94381215c9f977f5cc82e221492e92": "expression_system",
    "597f80c6779c7baab9933c062608e93fa160381d9349a624c222943172b16f82": "goal_system",
    "94210a1e19a01751281f265fdc16491902d99c52e848b815e45996165763f15d": "strategy_system",
    "2c3dfd18f7a3583b4f27e4ba5f4bd2947503cc32b3f690e6c60796d78ddb8a84": "small_specialist_user",
}


def read_inputs(config: TrainConfig, manifest: Manifest | None) -> Inputs:
    """Reads the inputs of the run that resumes from `manifest`, or of a new run if that is None."""
    if manifest is None:
        return Inputs.from_config(config)
    inputs = Inputs.from_config(restore_run_settings(config, manifest))
    for model in (inputs.student, inputs.teacher):
        if isinstance(model, PretrainedModel):
            model.tokenizer.match_fingerprint(manifest["hashes"]["tokenizer"])  # Restores the run's chat template.
    return inputs


def restore_run_settings(config: TrainConfig, manifest: Manifest) -> TrainConfig:
    """Returns `config` with the values in `manifest`, wherever a default has changed since the run's start.

    `RunWriter.open_run` refuses any other difference.
    """
    settings = IMPLIED_SETTINGS | manifest["settings"]
    changes = _select_stored_values(config, IMPLIED_SETTINGS, settings)
    method_changes = _select_stored_values(config.method, IMPLIED_METHOD_SETTINGS, settings["method"])
    changes["method"] = dataclasses.replace(config.method, **method_changes)
    stored_templates = {
        use: make_inline_template(source)
        for use, source in manifest["templates"].items()
        if (name := _TEMPLATE_VERSIONS.get(hash_text(source))) and name == getattr(config.templates, use, None)
    }
    changes["templates"] = dataclasses.replace(config.templates, **stored_templates)
    config = dataclasses.replace(config, **changes)
    is_version_0_2 = not settings["escape_history"] and not settings.get("cycle_scenarios")
    return _migrate_version_0_2(config, settings) if is_version_0_2 else config


def _select_stored_values(section: object, implied: JsonObject, stored: JsonObject) -> dict[str, Any]:
    """Returns the run's value of each setting in `implied` that `section` leaves at its default."""
    return {
        name: stored.get(name, value)
        for name, value in implied.items()
        if getattr(section, name) == getattr(type(section), name)
    }


def _migrate_version_0_2(config: TrainConfig, settings: JsonObject) -> TrainConfig:
    """Version 0.2.0 sorted the action types, and lacked two bindings of `quickstart.gin` and four of `paper.gin`."""
    if (config.method.loss, config.update.epochs) == ("forward_kl", 2):
        config = dataclasses.replace(
            config,
            method=dataclasses.replace(config.method, loss=settings["method"]["loss"]),
            update=dataclasses.replace(config.update, epochs=settings["update"]["epochs"]),
        )
    action_types = tuple(sorted(config.rules.action_types))
    if action_types == tuple(settings["rules"]["action_types"]):
        config = dataclasses.replace(config, rules=dataclasses.replace(config.rules, action_types=action_types))
    if not (config.cycle_scenarios and config.method.score_raw_goal):
        return config
    return dataclasses.replace(
        config,
        cycle_scenarios=False,
        max_context=settings["max_context"],
        method=dataclasses.replace(config.method, score_raw_goal=False),
        update=dataclasses.replace(config.update, group_tokens=settings["update"]["group_tokens"]),
    )
