"""Counts the proposals that pass each stage of selection, and why the others were dropped (Tables 18 and 19)."""

import collections
from collections.abc import Iterable

from tact_jax.dialogue.records import ORIGINAL, BranchRecord, BranchStatus, NodeRecord

FUNNEL_STAGES = ("proposed", "scorable", "eligible", "selected")


def get_proposals(node: NodeRecord) -> dict[str, BranchRecord]:
    """Returns every branch except the original, keyed by specialist."""
    return {name: branch for name, branch in node["branches"].items() if name != ORIGINAL}


def get_eligible_proposals(node: NodeRecord) -> dict[str, BranchRecord]:
    """Returns the eligible branches, including the selected one."""
    statuses = (BranchStatus.ELIGIBLE, BranchStatus.SELECTED)
    return {name: branch for name, branch in get_proposals(node).items() if branch["status"] in statuses}


def compute_funnel(nodes: Iterable[NodeRecord]) -> dict[str, dict[str, int]]:
    """Returns each specialist's counts. The keys are FUNNEL_STAGES and each status that dropped a proposal."""
    funnel: dict[str, collections.Counter[str]] = {}
    for node in nodes:
        for name, branch in get_proposals(node).items():
            counts = funnel.setdefault(name, collections.Counter(dict.fromkeys(FUNNEL_STAGES, 0)))
            if branch["call"] is not None:
                counts["proposed"] += 1
            if branch["gain"] is not None and node["branches"][ORIGINAL]["gain"] is not None:
                counts["scorable"] += 1
            if branch["status"] == BranchStatus.SELECTED:
                counts["eligible"] += 1
            counts[str(branch["status"])] += 1
    return {name: dict(counts) for name, counts in funnel.items()}


def count_choices(nodes: Iterable[NodeRecord], failed_actions: int) -> dict[str, int]:
    """Counts the actions of A by their number of eligible proposals, and the nodes where another ranking differs.

    `failed_actions` is the number of invalid actions of A, which have no node.
    """
    counts = {
        "none eligible": failed_actions,
        "one eligible": 0,
        "several eligible": 0,
        "IG-only differs": 0,
        "shortest differs": 0,
    }
    for node in nodes:
        eligible = get_eligible_proposals(node)
        if not eligible:
            counts["none eligible"] += 1
            continue
        counts["one eligible" if len(eligible) == 1 else "several eligible"] += 1
        gains = {name: branch["gain"] or 0.0 for name, branch in eligible.items()}
        costs = {name: branch["cost"] or 0 for name, branch in eligible.items()}
        selected = str(node["selected"])
        if max(gains.values()) > gains[selected]:
            counts["IG-only differs"] += 1
        if min(costs.values()) < costs[selected]:
            counts["shortest differs"] += 1
    return counts
