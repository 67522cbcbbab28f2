"""Distinguishes equal names by their paths, so that no name depends on the order of a command's arguments."""

import collections
from collections.abc import Sequence
from pathlib import Path

from tact_jax.utils.escaping import escape_control_characters


def get_shortest_suffixes(paths: Sequence[Path]) -> dict[Path, str]:
    """Names each path by its shortest suffix that no other path has."""
    names: dict[Path, str] = {}
    for length in range(1, max((len(path.parts) for path in paths), default=0) + 1):
        suffixes = collections.Counter(path.parts[-length:] for path in paths)
        for path in paths:
            if suffixes[path.parts[-length:]] == 1:
                names.setdefault(path, "/".join(path.parts[-length:]))
    return {path: names.get(path, str(path)) for path in paths}


def make_names_unique(names: Sequence[str], paths: Sequence[Path]) -> list[str]:
    """Appends to each repeated name the part in which its path differs from the others', as in `tact (a)`."""
    paths_by_name = collections.defaultdict(list)
    for name, path in zip(names, paths, strict=True):
        paths_by_name[name].append(path)
    labels = {}
    for name, named_paths in paths_by_name.items():
        if len(named_paths) == 1:
            labels[named_paths[0]] = name
            continue
        stems = named_paths
        while len({stem.name for stem in stems}) == 1:
            stems = [stem.parent for stem in stems]
        suffixes = get_shortest_suffixes(stems)
        labels |= {path: f"{name} ({suffixes[stem]})" for path, stem in zip(named_paths, stems, strict=True)}
    return [escape_control_characters(labels[path]) for path in paths]
