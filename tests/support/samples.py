"""Generated files in the formats of AgentSense and SDPO, and a cache of the real SOTOPIA files."""

import json
import shutil

from tact_jax.utils.storage import encode_json_lines


def make_agentsense_file(two_person=146, three_person=99):
    """Five instances of each template. As in the real file, `template_idx` has gaps and `private_info` may be empty."""

    def make_character(name, has_secret):
        questions = {key: [{"obj": name, "question": "Was it achieved?"}] for key in ("self", "others", "judge")}
        return {
            "name": name,
            "goals": [{"goal": f"Goal {number} of {name}.", "eval_questions": questions} for number in (1, 2)],
            "private_info": f"Secret of {name}." if has_secret else "",
            "info_reason_questions": [],
            "profile": f"{name} is café staff.",
            "agent": {"name": name, "age": 30},
        }

    return encode_json_lines(
        {
            "sample_idx": 5 * template + instance,
            "template_idx": 3 * template + 1,
            "background": f"Place {template}.",
            "description": "They meet.",
            "characters": [
                make_character(name, has_secret=template % 2 == 0)
                for name in (("First", "Second") if template < two_person else ("First", "Second", "Third"))
            ],
        }
        for template in range(two_person + three_person)
        for instance in range(5)
    )


def fill_data_cache(data, cache_home):
    """Saves the real benchmark files in `data` where a user would save them manually."""
    directory = cache_home / "tact_jax" / "data"
    directory.mkdir(parents=True)
    for path in (*data.glob("sotopia/*.jsonl"), data / "sotopia_generated/redis_json_data.json"):
        shutil.copyfile(path, directory / path.name)
    shutil.copyfile(data / "sotopia_pi/episode_index.jsonl", directory / "sotopia_pi_episodes.jsonl")
    return directory


def make_conversation(*values):
    return {
        "conversations": [{"from": ("human", "gpt")[index % 2], "value": value} for index, value in enumerate(values)]
    }


def make_sdpo_file(count, paired):
    """As in SDPO's files, the rejected side comes first, and each turn after the context is unescaped action JSON."""
    sides = [("Well, let me think.", "So?", "Maybe."), ("No.", "Fine.", "Good.", 'Say "bye".', "Bye.")]
    if not paired:
        sides = sides[1:]
    return json.dumps(
        [
            make_conversation(f"Talk {index}.", *map(format_sdpo_action, ("Hi.", "Deal?", *side)))
            for index in range(count)
            for side in sides
        ]
    ).encode()


def format_sdpo_action(speech):
    return f'{{"action_type": "speak", "argument": "{speech}"}}'
