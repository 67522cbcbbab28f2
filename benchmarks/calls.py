"""The recorded model calls that the benchmarks count and replay."""

from collections.abc import Mapping, Sequence
from typing import Any

Call = Mapping[str, Any]  # A call record, or a synthetic one with only the keys that its reader needs.


def select_calls(calls: Sequence[Call], purpose: str) -> list[Call]:
    """Returns the calls with this `purpose`, in order."""
    return [call for call in calls if call["purpose"] == purpose]
