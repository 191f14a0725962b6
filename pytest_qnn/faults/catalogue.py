"""The catalogue of known faults: every `Entry` at the top level of a module in `entries/`."""

from __future__ import annotations

import importlib
import pkgutil

from pytest_qnn.faults import entries
from pytest_qnn.faults.entry import Entry

_FAMILIES = [
    importlib.import_module(each.name) for each in pkgutil.iter_modules(entries.__path__, f"{entries.__name__}.")
]
_ENTRIES = [value for family in _FAMILIES for value in vars(family).values() if isinstance(value, Entry)]
CATALOGUE = {entry.id: entry for entry in sorted(_ENTRIES, key=lambda entry: entry.id)}


def search(words: list[str]) -> list[Entry]:
    """Return the entries whose text holds every word, in any case. An op may be written as `aten.log.default`."""

    def bare(word: str) -> str:
        first, *rest = word.lower().removesuffix("()").split(".")
        if rest and first == "aten":
            return rest[0]
        return rest[-1] if rest and first in ("f", "nn", "torch") else word.lower()

    def text(entry: Entry) -> str:
        said = (entry.id, entry.ops, entry.ops.replace("_", ""), entry.symptom, entry.cause, *entry.precisions)
        return " ".join([*said, *(error.__name__ for error in entry.errors)]).lower()

    return [entry for entry in CATALOGUE.values() if all(bare(word) in text(entry) for word in words)]
