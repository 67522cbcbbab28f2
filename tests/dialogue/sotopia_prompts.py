"""Plays scripted turns in SOTOPIA's environment, and prints the prompts that its agents and its judge send."""

import asyncio
import json
import sys
from pathlib import Path

from sotopia.agents import Agents, LLMAgent
from sotopia.database import AgentProfile, EnvironmentProfile, SotopiaDimensions
from sotopia.envs import ParallelSotopiaEnv
from sotopia.envs.evaluators import EpisodeLLMEvaluator, EvaluationForAgents
from sotopia.generation_utils import generate
from sotopia.messages import AgentAction

DATA_DIRECTORY = Path(sys.argv[1])
SCRIPT = json.loads(sys.argv[2])
MODEL = "custom/none@none"
requests = []


def read_records(name):
    return [json.loads(line) for line in (DATA_DIRECTORY / f"{name}.jsonl").read_text().splitlines()]


async def intercept_request(**call):
    requests.append(call["messages"])
    raise RuntimeError("intercepted")


async def play_script(environment, characters):
    profile = EnvironmentProfile(
        **environment | {"relationship": int(environment["relationship"]), "agent_constraint": None}
    )
    seats = [LLMAgent(agent_profile=AgentProfile(**character), model_name=MODEL) for character in characters]
    sotopia_environment = ParallelSotopiaEnv(env_profile=profile, action_order="round-robin")
    sotopia_environment.available_action_types.sort()
    observations = sotopia_environment.reset(agents=Agents({seat.agent_name: seat for seat in seats}))
    for seat in seats:
        seat.goal = "unused"
    for action in SCRIPT:
        for seat in seats:
            await seat.aact(observations[seat.agent_name])
        observations = sotopia_environment.step({seat.agent_name: AgentAction(**action) for seat in seats})[0]
    await EpisodeLLMEvaluator(MODEL, EvaluationForAgents[SotopiaDimensions]).__acall__(
        len(SCRIPT), sotopia_environment.inbox
    )


async def main():
    environments = {record["env_id"]: record for record in read_records("environment_profiles")}
    characters = {record["agent_id"]: record for record in read_records("agent_profiles")}
    prompts = {}
    for pairing in read_records("env_agent_combo_storages"):
        await play_script(environments[pairing["env_id"]], [characters[name] for name in pairing["agent_ids"]])
        prompts[pairing["combo_id"]] = requests.copy()
        requests.clear()
    print(json.dumps(prompts))


generate.acompletion = intercept_request
generate.log.disabled = True
asyncio.run(main())
