"""Reading the ops in segments of only a few, to show that a cut changes no verdict."""

from pytest_qnn.accuracy import segments


def limit_segments(ops: int) -> None:
    segments.LIMIT = segments.LIMIT._replace(ops=ops)
