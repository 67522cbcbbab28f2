"""The columns of a scenario table, and the mapping from a user's headings to them."""

import difflib
import functools
import re
from collections.abc import Collection, Mapping

from tact_jax.errors import UserError

REQUIRED = ("scenario", "goal_a", "goal_b")
COLUMNS = (
    *REQUIRED,
    *("id", "name_a", "name_b", "background_a", "background_b", "secret_a", "secret_b"),
    *("opening_message", "first_speaker"),
)
MAX_METADATA_COLUMNS = 200
_MAX_HEADING_LENGTH = 40
_NEAR_MISS_SIMILARITY = 0.8
_SEPARATORS = re.compile(r"[\W_]+")
_COLUMN_BY_LETTERS: dict[str, str] = {column.replace("_", ""): column for column in COLUMNS}


class ColumnMap:
    """Resolves a heading to one of COLUMNS or to a metadata key, ignoring letter case, spacing and punctuation."""

    def __init__(self, heading_by_name: Mapping[str, str] | None = None) -> None:
        """`heading_by_name` maps a column, or a new name for a metadata column, to the heading in the user's table."""
        self._name_by_heading: dict[str, str] = {}
        self._mapped_headings: dict[str, str] = {}
        for name, heading in (heading_by_name or {}).items():
            if not (isinstance(name, str) and isinstance(heading, str) and name.strip() and heading.strip()):
                raise UserError(f"A column mapping needs a name and a header as text, not {name!r}: {heading!r}.")
            column = _COLUMN_BY_LETTERS.get(normalize_heading(name)) or _to_metadata_key(name)
            if similar_column := _find_near_miss(column):
                raise UserError(f"--column={name}={heading}: unknown column. Did you mean {similar_column}?")
            if column in self._mapped_headings or normalize_heading(heading) in self._name_by_heading:
                raise UserError(f"--column={name}={heading}: each column and each header can be mapped only once.")
            self._name_by_heading[normalize_heading(heading)] = column
            self._mapped_headings[column] = heading
        self._openings = {letters[:2] for letters in (*self._name_by_heading, *_COLUMN_BY_LETTERS)}
        # Longer text names no column, so callers can skip most cells without normalizing them.
        self.max_heading_length = _MAX_HEADING_LENGTH + max(map(len, self._mapped_headings.values()), default=0)

    def get_name(self, heading: str) -> str:
        """Returns the column that `heading` names, or else its metadata key, which is in snake_case."""
        return self._find_known_name(heading) or _to_metadata_key(heading)

    def get_column(self, heading: str) -> str | None:
        """Returns the member of COLUMNS that `heading` names, or None."""
        opening = heading[:2].lower()
        if opening.isascii() and opening.isalnum() and opening not in self._openings:
            return None  # Every row's cells are tested as headings, so most are rejected without normalizing them.
        name = self._find_known_name(heading)
        return name if name in COLUMNS else None

    def _find_known_name(self, heading: str) -> str | None:
        letters = normalize_heading(heading)
        return self._name_by_heading.get(letters) or _COLUMN_BY_LETTERS.get(letters)

    def validate_header(self, location: str, headings: Collection[str]) -> None:
        """Raises UserError if a required column or a mapped heading is absent, or if there are too many columns."""
        names = set(map(self.get_name, headings))
        metadata_count = len(names.difference(COLUMNS))
        if metadata_count > MAX_METADATA_COLUMNS:
            raise UserError(f"{location}: {metadata_count:,} extra columns exceed the limit of {MAX_METADATA_COLUMNS}.")
        # A mapping also applies to tables that do not need it. Then an absent heading is not a typo.
        is_in_use = any(normalize_heading(heading) in self._name_by_heading for heading in headings)
        is_for_another_table = not is_in_use and not self._mapped_headings.keys().isdisjoint(REQUIRED)
        for name, heading in self._mapped_headings.items():
            if name not in names and (name in REQUIRED or (metadata_count and not is_for_another_table)):
                raise UserError(f"{location}: --column={name}={heading} matches no header. {list_headings(headings)}")
        if missing := [column for column in REQUIRED if column not in names]:
            raise UserError(
                f"{location}: the table lacks the required columns {', '.join(missing)}. {list_headings(headings)} "
                f"Rename the headers, or map them as in --column={missing[0]}=HEADER."
            )

    def reject_near_miss(self, location: str, heading: str) -> None:
        """Raises UserError for a misspelled column, which as metadata would silently be left out of the prompts."""
        if similar_column := _find_near_miss(self.get_name(heading)):
            raise UserError(
                f"{location}, column {heading[:80]!r}: unknown column. Did you mean {similar_column}? "
                f"The columns are {', '.join(COLUMNS)}. To keep it as metadata, rename it with --column=NAME=HEADER."
            )


@functools.lru_cache(maxsize=1024)
def normalize_heading(heading: str) -> str:
    """Returns the heading's lower-case letters and digits, or its stripped text if it has none."""
    return _SEPARATORS.sub("", heading.lower()) or heading.strip()


def list_headings(headings: Collection[str]) -> str:
    """Returns a sentence for an error message, with up to 30 headings."""
    quoted = [repr(heading.strip()[:60]) for heading in list(headings)[:30]]
    return f"The headers found are {', '.join(quoted)}{', ...' if len(headings) > len(quoted) else '.'}"


def make_duplicate_column_error(location: str, name: str, heading: str) -> UserError:
    """Returns the error for a second heading that resolves to `name`."""
    return UserError(
        f"{location}, column {name}: it occurs twice, once as {heading!r}. "
        "Remove one, or rename it with --column=NAME=HEADER."
    )


@functools.lru_cache(maxsize=1024)
def _to_metadata_key(heading: str) -> str:
    return _SEPARATORS.sub("_", heading.lower()).strip("_") or heading.strip() or "unnamed"


@functools.lru_cache(maxsize=1024)
def _find_near_miss(name: str) -> str | None:
    """Returns the column that a metadata key probably meant. Keys such as `scenario_type` and `bid` are valid."""
    if name in COLUMNS or name.startswith("scenario_"):
        return None
    is_private_field = name.partition("_")[0] in ("goal", "secret", "background")
    candidates = _COLUMN_BY_LETTERS.keys() - {"id"}
    cutoff = 0.0 if is_private_field else _NEAR_MISS_SIMILARITY
    matches = difflib.get_close_matches(normalize_heading(name[:80]), candidates, n=1, cutoff=cutoff)
    return _COLUMN_BY_LETTERS[matches[0]] if matches else None
