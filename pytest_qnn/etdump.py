"""Read an ETDump from any ExecuTorch backend, with the right unit on every figure. Needs neither pytest nor torch."""

from pytest_qnn.profiling.dump import MAX_BYTES, ETDump, ETDumpError, Event, Row, Run, Stats, Summary

__all__ = ["MAX_BYTES", "ETDump", "ETDumpError", "Event", "Row", "Run", "Stats", "Summary"]
