"""The methods that a test has lowered and then left alone. Each still has a cost, and so a record of its own."""

from __future__ import annotations

import dataclasses

from pytest_qnn.records import Program, Record
from pytest_qnn.toolchain.pte import read_methods


class Unverified:
    def __init__(self) -> None:
        # Each with a hash of its program, which may be too large to keep.
        self._records: list[tuple[int, Record]] = []

    def add(self, record: Record, program: Program) -> None:
        """Note each method that reached HTP. `record` is that of the stage that lowered the program."""
        if not program.pte:
            return
        methods = read_methods(program.pte)
        on_htp = [name for name, method in methods.items() if method.partitions]
        for name in sorted(on_htp or list(methods)[:1]):
            own = dataclasses.replace(record, method=name, cost=program.cost_of(name), only_lowered=True)
            self._records.append((hash(program.pte), own))

    def discard(self, program: Program, method: str) -> None:
        """Forget a method that a call has verified or run, since that call has its own record."""
        used = hash(program.pte), method
        self._records = [(key, record) for key, record in self._records if (key, record.method) != used]

    def records(self, test: str, others: int) -> list[Record]:
        """The records, numbered on from the `others` that the test has."""
        for number, (_, record) in enumerate(self._records, others + 1):
            record.name = test if number == 1 else f"{test} #{number}"
        return [record for _, record in self._records]
