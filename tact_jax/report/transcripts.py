"""Converts dialogue records to the JSON that page/browser.js renders."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence

from tact_jax.dialogue import behaviour
from tact_jax.dialogue.records import CallRecord, DialogueRecord, NodeRecord, Purpose, Recovery, SampleRecord
from tact_jax.dialogue.scenario import A, B
from tact_jax.errors import UserError
from tact_jax.evaluation.comparison import resolve_margin
from tact_jax.evaluation.records import DialogueLine
from tact_jax.evaluation.rubric import Criterion, CriterionType
from tact_jax.evaluation.store import merge_reasons
from tact_jax.report.entries import Entry
from tact_jax.report.slices import Slices, format_slice
from tact_jax.report.training import Run
from tact_jax.runs.schema import JsonObject

type TokenDecoder = Callable[[Sequence[int]], list[str]]  # Returns the text that each token id adds.


def make_run_transcripts(run: Run) -> list[JsonObject]:
    """Returns the run's dialogues. A turn that has a node includes its branches and token advantages."""
    nodes = {(node["dialogue"], node["turn"]): node for node in run.nodes}
    has_teacher_scores = any(call["purpose"] == Purpose.TEACHER for call in run.score_calls.values())
    decode_tokens = _load_token_decoder(run) if has_teacher_scores else _format_token_ids
    transcripts = []
    for dialogue in run.dialogues:
        title = f"batch {dialogue['batch']}, dialogue {dialogue['dialogue']}"
        transcript = _make_transcript(dialogue, title, run.is_chat, behaviour.find_repeats(dialogue["turns"]))
        for turn_index, turn in enumerate(transcript["turns"]):
            if node := nodes.get((dialogue["dialogue"], turn_index)):
                turn["node"] = _describe_node(node, run.score_calls, decode_tokens)
        transcripts.append(transcript)
    return transcripts


def describe_evaluation(entry: Entry, baseline: Entry, slices: Slices) -> JsonObject:
    """Returns the entry's transcripts with their slices and whether each is worse than the baseline's.

    `worse` refers to the primary criterion of the first judge that rated both entries.
    """
    slice_indices = collections.defaultdict(list)
    for index, cases in enumerate(slices.values()):
        for case in cases:
            slice_indices[case].append(index)
    worse_cases = _find_worse_cases(entry, baseline)
    dialogues = make_evaluation_transcripts(entry)
    prompt_indices: dict[str, int] = {}  # Most dialogues share one system prompt, which is stored once.
    for transcript in dialogues:
        case = transcript["title"]
        transcript["slices"] = slice_indices[case]
        transcript["flags"]["worse"] = case in worse_cases
        if prompt := entry.dialogues[case].get("system_prompt"):
            transcript["systemPromptIndex"] = prompt_indices.setdefault(prompt, len(prompt_indices))
    return {
        "dialogues": dialogues,
        "slices": list(itertools.starmap(format_slice, slices)),
        "systemPrompts": list(prompt_indices),
    }


def make_evaluation_transcripts(entry: Entry) -> list[JsonObject]:
    """Returns the entry's complete dialogues, sorted by case, with each judge's scores of the agent and its reasons."""
    transcripts: dict[str, JsonObject] = {
        case: _make_transcript(dialogue, case, entry.is_chat, entry.repeats[case]) | {"ratings": []}
        for case, dialogue in sorted(entry.dialogues.items())
    }
    for ratings in entry.ratings.values():
        reasons = merge_reasons(ratings.lines, ratings.rubric, entry.dialogues)
        criteria = sorted(
            (criterion for criterion in ratings.rubric.criteria if criterion.seat == A),
            key=lambda criterion: criterion != ratings.rubric.primary,
        )
        for case, scores in ratings.scores.items():
            rows = [
                [criterion.name, _format_score(criterion, scores), reasons.get(case, {}).get(criterion.name, "")]
                for criterion in criteria
            ]
            transcripts[case]["ratings"].append({"judge": ratings.judge["name"], "criteria": rows})
    return list(transcripts.values())


def _find_worse_cases(entry: Entry, baseline: Entry) -> set[str]:
    for key, ratings in entry.ratings.items():
        baseline_scores = baseline.ratings[key].scores if key in baseline.ratings else {}
        if paired_cases := ratings.scores.keys() & baseline_scores.keys():
            criterion = ratings.rubric.primary
            # A local judge's expected scores differ slightly between any two dialogues.
            is_local = ratings.judge["parameters"] is not None
            tolerance = resolve_margin(None, criterion.limits) if is_local and criterion.limits else 0
            return {
                case
                for case in paired_cases
                if ratings.scores[case][criterion.name] < baseline_scores[case][criterion.name] - tolerance
            }
    return set()


def _format_score(criterion: Criterion, scores: Mapping[str, float]) -> str:
    score = scores[criterion.name]
    if criterion.type == CriterionType.BOOLEAN:
        return f"{score:.0%} yes" if 0 < score < 1 else "yes" if score else "no"
    return f"{score:.3g}" if abs(score) < 100 else f"{score:g}"


def _make_transcript(
    dialogue: DialogueRecord | DialogueLine, title: str, is_chat: bool, repeats: Mapping[int, bool]
) -> JsonObject:
    scenario = dialogue["scenario"]
    turns = []
    for index, record in enumerate(dialogue["turns"]):
        # A chat message is shown as it was sent. Its action type only marks the end of the chat.
        text = record["action"]["argument"] if is_chat and record["action"] else _format_sample(record)
        turn = {"seat": "AB".index(record["seat"]), "text": text, "cost": record["cost"]}
        turns.append(turn | {"isRepeat": True} if repeats.get(index) else turn)
    return {
        "title": title,
        "situation": scenario["judge_situation"],
        "names": [role["name"] for role in scenario["roles"]],
        "goals": scenario["judge_goals"],
        "endReasons": dialogue["end_reasons"],
        "tokens": behaviour.count_agent_tokens(dialogue["turns"]),
        "flags": {
            "left": behaviour.has_left(dialogue["turns"], B if is_chat else A),
            "repeated": any(repeats.values()),
        },
        "turns": turns,
    }


def _format_sample(sample: SampleRecord | None) -> str:
    """Returns speech as is, another action after its type, and malformed output after its failure."""
    if not sample:
        return ""
    action = sample["action"]
    if not action or sample.get("recovery") == Recovery.REPLACED:
        return f"[{sample['failure']}] {sample['text'] or ''}" if "failure" in sample else ""
    if action["action_type"] == "speak":
        return action["argument"]
    return f"[{action['action_type']}] {action['argument']}"


def _describe_node(node: NodeRecord, score_calls: Mapping[str, CallRecord], decode_tokens: TokenDecoder) -> JsonObject:
    branches = [
        [
            name,
            branch["status"],
            _format_sample(branch),
            branch["cost"],
            _format_sample(branch["reply"]),
            None if branch["gain"] is None else round(branch["gain"], 3),
        ]
        for name, branch in node["branches"].items()
    ]
    call_prefix = f"{node['dialogue']}/{node['turn']}"
    teacher_call = score_calls.get(f"{call_prefix}/{Purpose.TEACHER}")
    student_call = score_calls.get(f"{call_prefix}/{Purpose.STUDENT}")
    advantages = _compute_advantages(teacher_call, student_call, decode_tokens) if teacher_call and student_call else []
    return {"status": node["status"], "branches": branches, "advantages": advantages}


def _compute_advantages(
    teacher_call: CallRecord, student_call: CallRecord, decode_tokens: TokenDecoder
) -> list[tuple[str, float]]:
    """Returns the text of each token, and the teacher's log-probability minus the student's."""
    advantages: list[tuple[str, float]] = []
    for text, teacher_logprob, student_logprob in zip(
        decode_tokens(teacher_call["token_ids"]),
        teacher_call.get("policy_logprobs") or teacher_call["logprobs"],
        student_call.get("policy_logprobs") or student_call["logprobs"],
        strict=True,
    ):
        advantage = teacher_logprob - student_logprob
        if advantages and not advantages[-1][0]:  # The previous token is an incomplete UTF-8 character.
            advantage += advantages.pop()[1]
        advantages.append((text, round(advantage, 3)))
    return advantages


def _load_token_decoder(run: Run) -> TokenDecoder:
    """Returns the student's decoder, or one that prints ids if the student is unavailable or has changed."""
    from tact_jax.engine.tokenizer import ChatTokenizer  # transformers takes seconds to import.
    from tact_jax.model.checkpoint import Checkpoint

    manifest = run.directory.read_manifest()
    with contextlib.suppress(UserError):
        tokenizer = ChatTokenizer(Checkpoint.from_name(manifest["names"]["student"]).directory)
        if tokenizer.match_fingerprint(manifest["hashes"]["tokenizer"]):
            return tokenizer.decode_incrementally
    return _format_token_ids


def _format_token_ids(token_ids: Sequence[int]) -> list[str]:
    return [f"#{token_id} " for token_id in token_ids]
