"""The only list of known faults. The suite's marks and `docs/known-faults.md` refer to it by id."""

from __future__ import annotations

from pytest_qnn.faults.entries import (
    arithmetic,
    attention,
    convolutions,
    forms,
    indexing,
    integers,
    layers,
    resampling,
    utilities,
)
from pytest_qnn.faults.entry import Entry

_FAMILIES = (arithmetic, attention, convolutions, forms, indexing, integers, layers, resampling, utilities)
CATALOGUE: dict[str, Entry] = dict(sorted((entry.id, entry) for family in _FAMILIES for entry in family.ENTRIES))


def search(words: list[str]) -> list[Entry]:
    """The entries whose text holds every word, in any letter case. An op may be written as `aten.log.default`."""

    def bare(word: str) -> str:
        parts = word.lower().removesuffix("()").split(".")
        return (
            parts[1]
            if parts[0] == "aten" and parts[1:]
            else parts[-1]
            if parts[0] in ("f", "nn", "torch")
            else word.lower()
        )

    def text(entry: Entry) -> str:
        said = (entry.id, entry.ops, entry.ops.replace("_", ""), entry.symptom, entry.cause, *entry.precisions)
        return " ".join([*said, *(error.__name__ for error in entry.errors)]).lower()

    return [entry for entry in CATALOGUE.values() if all(bare(word) in text(entry) for word in words)]
