"""Prints SOTOPIA's two prompts as Jinja templates. `official` runs this file as a script.

The package builds each prompt from placeholders, and its model request is intercepted before it is sent.
"""

import asyncio
import json
import re
from collections.abc import Coroutine
from types import SimpleNamespace
from typing import Any

from sotopia.database import SotopiaDimensions
from sotopia.database.persistent_profile import RelationshipType
from sotopia.envs import evaluators, parallel
from sotopia.generation_utils import generate
from sotopia.messages import AgentAction, Observation, ScriptBackground

_TURN = 987654
_TYPES = ["leave", "speak", "none"]
_MODEL = "custom/none@none"  # This form skips the lookup of the model capabilities.


class _RequestIntercepted(BaseException):
    """Not a subclass of Exception, which the package would catch."""


async def _intercept_request(**call: Any) -> None:
    raise _RequestIntercepted(call["messages"])


def _capture_prompt(call: Coroutine[Any, Any, Any]) -> str:
    try:
        asyncio.run(call)
    except _RequestIntercepted as intercepted:
        ((message,),) = intercepted.args
        return str(message["content"])
    raise RuntimeError("the package made no model request")


def _as_jinja(text: str) -> str:
    """Converts ⟦value⟧ and ⟪statement⟫ to Jinja syntax, and escapes all other text."""
    text = re.sub(r"\{[{%#]", r"{{ '\g<0>' }}", text)
    return text.replace("⟦", "{{ ").replace("⟧", " }}").replace("⟪", "{% ").replace("⟫", " +%}")


def _build_bio_macro() -> str:
    fields = ("first_name", "last_name", "age", "occupation", "gender_pronoun", "public_info", "personality_and_values")
    values = {field: f"⟦profile.{field}⟧" for field in (*fields, "secret")} | {
        "occupation": "⟦profile.occupation|lower⟧"
    }
    marked = parallel.get_bio(RelationshipType.friend, SimpleNamespace(**values, gender="Man"), 0)
    genders = {gender: parallel._map_gender_to_adj(gender) for gender in ("Man", "Woman", "Nonbinary")}
    bio = parallel.render_text_for_environment(marked).replace(genders["Man"], f"⟦{genders}.get(profile.gender, '')⟧")
    fallback = "⟦[background, secret and 'Secret: ' ~ secret]|select|join(' ') or 'Unknown'⟧"
    return f"⟪macro bio(profile, background, secret)⟫⟪if 'first_name' in profile⟫{bio}⟪else⟫{fallback}⟪endif⟫⟪endmacro⟫"


def _format_context(situation: str, names: list[str], bios: list[str], goals: list[str]) -> str:
    background = ScriptBackground(scenario=situation, agent_names=names, agent_backgrounds=bios, agent_goals=goals)
    return str(background.to_natural_language())


def _build_action_template() -> str:
    def select_by_seat(active: str, inactive: str) -> list[str]:
        return [f"⟦{active} if seat == {seat} else {inactive}⟧" for seat in (0, 1)]

    def format_observation(text: str, turn: int) -> str:
        return str(Observation(last_turn=text, turn_number=turn, available_actions=[]).to_natural_language())

    context = _format_context(
        "⟦situation ~ profile.get('situation_ending', '')⟧",
        select_by_seat("name", "partner"),
        select_by_seat("bio(profile, background, secret)", "'Unknown'"),
        select_by_seat("goal ~ (profile.get('goal_ending', '') if seat == 0 else '')", "'Unknown'"),
    )
    turn = format_observation("⟦line⟧", _TURN + 1).replace(str(_TURN), "⟦loop.index0⟧")
    history = f"{format_observation(context, 0)}⟪for line in turns⟫\n{turn}⟪endfor⟫"
    prompt = _capture_prompt(generate.agenerate_action(_MODEL, history, _TURN, _TYPES, "⟦name⟧", ""))
    return prompt.replace(str(_TURN), "⟦turn⟧").replace(" ".join(_TYPES), "⟦action_types|join(' ')⟧")


def _build_judge_template() -> str:
    context = _format_context(
        "⟦situation ~ a.profile.get('judge_situation_ending', '')⟧",
        ["⟦a.name⟧", "⟦b.name⟧"],
        [f"⟦bio({role}.profile, {role}.background, {role}.secret)⟧" for role in "ab"],
        ["⟦a.goal ~ a.profile.get('goal_ending', '')⟧", "⟦b.goal⟧"],
    )
    history = f"{context}⟪for line in turns⟫\nTurn #⟦loop.index⟧⟪if line⟫\n⟦line⟧⟪endif⟫⟪endfor⟫"
    judge = evaluators.EpisodeLLMEvaluator(_MODEL, evaluators.EvaluationForAgents[SotopiaDimensions])
    speakers = [(name, AgentAction(action_type="leave", argument="")) for name in "ab"]
    return _capture_prompt(judge.__acall__(turn_number=1, messages=speakers, history=history))


if __name__ == "__main__":
    generate.acompletion = _intercept_request
    templates = {"sotopia_act": _build_action_template(), "sotopia_judge": _build_judge_template()}
    print(json.dumps({name: _as_jinja(_build_bio_macro() + text) for name, text in templates.items()}))
