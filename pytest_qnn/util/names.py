"""Looking up a name that a user typed."""

from __future__ import annotations

from collections.abc import Iterable

from pytest_qnn.errors import InputError


def choose(kind: str, typed: object, choices: Iterable[str], hint: str = "") -> str:
    """The choice that `typed` spells, in any letter case; a typo gets a suggestion."""
    by_lower = {choice.lower(): choice for choice in choices}
    text = str(typed).strip().lower()
    if text in by_lower:
        return by_lower[text]
    import difflib

    close = difflib.get_close_matches(text, by_lower, n=3)
    suggestion = f" Did you mean {' or '.join(by_lower[name] for name in close)}?" if close else ""
    raise InputError(f"unknown {kind} {typed!r}.{suggestion} {hint or 'Choose from ' + ', '.join(by_lower.values())}.")


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def with_method(name: str, method: str | None) -> str:
    """A result's name, with its method unless that is the usual one."""
    return name if method in (None, "forward") else f"{name} ({method})"


def byte_size(count: float) -> str:
    """Word a size, such as "6.3 MB", in powers of 1,000."""
    size, unit = next(((size, unit) for size, unit in ((1e9, "GB"), (1e6, "MB")) if count >= size), (1e3, "kB"))
    return f"{count / size:.1f} {unit}"
