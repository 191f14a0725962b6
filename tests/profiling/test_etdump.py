"""The ETDump library and `pytest-qnn etdump`."""

import contextlib
import csv
import io
import json
import struct
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_qnn.cli import main
from pytest_qnn.compat.quiet import quiet
from pytest_qnn.etdump import MAX_BYTES, ETDump, ETDumpError, Stats
from pytest_qnn.profiling import export

BACKENDS = ("qnn", "xnnpack", "portable")


@pytest.mark.parametrize("backend", BACKENDS)
def test_raw_values_equal_the_inspectors(dumps, backend):
    path = str(dumps / f"{backend}.etdp")
    with quiet():
        from executorch.devtools.inspector import Inspector, TimeScale

        inspector = Inspector(path, source_time_scale=TimeScale.CYCLES, target_time_scale=TimeScale.CYCLES)
    events = [event for block in inspector.event_blocks for event in block.events if event.perf_data]
    theirs = sorted((event.name, int(value)) for event in events for value in event.perf_data.raw)
    ours = [event for run in ETDump(path).runs for event in run.events]
    assert len(ours) > 20
    assert sorted((e.name if e.start is not None else f"{e.name} ({e.unit})", e.value) for e in ours) == theirs


def test_qnns_figures_fit_together(dumps):
    dump = ETDump(dumps / "qnn.etdp")
    assert len(dump.executions(warmup=1)) == 3
    for run in dump.executions():
        assert 0 < run.total("QNN (execute) time") * 1000 <= run.total("Method::execute")
        cycles = [event for event in run.events if event.unit == "cycles"]
        accelerator = sum(event.value for event in cycles if event.name == "Accelerator (execute) time")
        assert sum(event.value for event in cycles if "OpId" in event.name) == accelerator > 0
    assert {row.unit for row in dump.events()} == {"ns", "us", "cycles", "count"}
    assert [row.name for row in dump.partitions()].count("DELEGATE_CALL") == 2
    assert {("aten_convolution_default", "cycles"), ("abs.out", "ns")} <= {(row.name, row.unit) for row in dump.ops()}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("clock", ["ns", "cycles"])
def test_the_summary_never_mixes_units(dumps, backend, clock):
    summary = ETDump(dumps / f"{backend}.etdp", clock=clock).summary()
    assert summary.unit == clock
    assert summary.ops.min > 0 and summary.framework.min > 0 and summary.load > 0
    assert summary.ops.mean + summary.framework.mean == pytest.approx(summary.total.mean)


def test_outputs_and_intermediates(dumps):
    run = ETDump(dumps / "portable.etdp", dumps / "portable.bin").executions()[0]
    torch.testing.assert_close(torch.tensor(run.outputs[0]), torch.load(dumps / "output.pt"))
    assert (1, 4, 6, 6) in [value.shape for _, value in run.intermediates]
    with pytest.raises(ETDumpError, match="outside the debug buffer"):
        ETDump(dumps / "portable.etdp", b"short")


def test_reading_timings_imports_no_torch(dumps):
    script = "import sys; from pytest_qnn.cli import main; main(sys.argv[1:]); "
    script += "assert not {'torch', 'pytest'} & set(sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, "etdump", dumps / "qnn.etdp"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    pytest.LineMatcher(done.stdout.splitlines()).re_match_lines([r"total +ms ", r"aten_relu_default +\d+ +cycles "])


def test_formats(dumps, tmp_path):
    hostile = tmp_path / "hostile.etdp"
    hostile.write_bytes((dumps / "qnn.etdp").read_bytes().replace(b"aten_relu_default", b"=cmd|\x1b[2J'/c',\"xx"))
    for name in ("out.json", "out.csv", "out.trace", "out.txt"):
        assert main(["etdump", str(hostile), "--warmup=1", "-o", str(tmp_path / name)]) == 0
    total = json.loads((tmp_path / "out.json").read_text())["summary"][0]
    assert (total["unit"], total["runs"], total["p50"]) == ("ns", 3, ETDump(hostile).summary(1).total.p50)
    names = [row["name"] for row in csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text()))]
    assert "'=cmd|\\x1b[2J'/c',\"xx" in names
    assert "\x1b" not in (tmp_path / "out.txt").read_text()
    spans = [entry for entry in json.loads((tmp_path / "out.trace").read_text())["traceEvents"] if entry["ph"] == "X"]
    executions = [span for span in spans if span["name"] == "Method::execute"]
    ops = [span for span in spans if span["args"]["unit"] == "cycles"]
    assert len(executions) == 3 and ops
    assert all(
        any(e["ts"] <= op["ts"] and op["ts"] + op["dur"] <= e["ts"] + e["dur"] for e in executions) for op in ops
    )


def test_bad_files(dumps, tmp_path, capsys):
    whole = (dumps / "qnn.etdp").read_bytes()
    contents = {
        "is empty": b"",
        "is truncated": whole[:-40],
        "not an ETDump": b"x" * 99,
        "It is a .pte": (dumps / "qnn.pte").read_bytes(),
    }
    for message, content in contents.items():
        (tmp_path / "bad").write_bytes(content)
        assert main(["etdump", str(tmp_path / "bad")]) == 2
        assert message in capsys.readouterr().err
    with open(tmp_path / "bad", "wb") as sparse:
        sparse.truncate(MAX_BYTES + 1)
    with pytest.raises(ETDumpError, match="limit of 256 MiB"):
        ETDump(tmp_path / "bad")


def test_a_small_file_cannot_expand_without_end():
    """Every run is the same table, and so is every event of it: a million events from 8 kB."""
    count = 1000

    def same_table_again_and_again():
        return struct.pack(f"<{count + 1}I", count, *(4 * (count - index) for index in range(count)))

    body = struct.pack("<I4s6H", 20, b"ED00", 12, 8, 0, 4, 0, 4)  # one vtable serves the dump and the run
    for _ in range(2):
        body += struct.pack("<iI", len(body) - 8, 4) + same_table_again_and_again()
    body += struct.pack("<i2H", -4, 4, 4)
    with pytest.raises(ETDumpError, match="refers to more data than it holds"):
        ETDump(struct.pack("<I", len(body)) + body)


@settings(max_examples=600)
@given(
    st.sampled_from(BACKENDS),
    st.lists(st.tuples(st.floats(0, 1), st.binary(min_size=1, max_size=8)), min_size=1, max_size=12),
)
def test_a_damaged_dump_gives_figures_or_the_clear_error(dumps, backend, damage):
    data = bytearray((dumps / f"{backend}.etdp").read_bytes())
    for share, junk in damage:
        at = int(share * (len(data) - len(junk)))
        data[at : at + len(junk)] = junk
    with contextlib.suppress(ETDumpError):
        dump = ETDump(bytes(data), dumps / f"{backend}.bin")
        assert all(render(dump, 0) for render in (export.to_text, export.to_json, export.to_csv, export.to_trace))


@given(st.lists(st.integers(0, 10**9), min_size=2))
def test_statistics_agree_with_torch(samples):
    stats, values = Stats.of(samples), torch.tensor(samples, dtype=torch.float64)
    wanted = (values.quantile(0.5), values.quantile(0.9), values.std(), values.quantile(0.75) - values.quantile(0.25))
    assert (stats.p50, stats.p90, stats.stdev, stats.iqr) == pytest.approx(list(map(float, wanted)), abs=1e-4)
