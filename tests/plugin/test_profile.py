"""--profile and the regression gate. No test here depends on how long anything takes: baselines are edited."""

import json
from xml.etree import ElementTree

import pytest

from pytest_qnn.profiling.baseline import compare

SOURCE = """
import torch
X = (torch.linspace(-1, 1, 12).view(3, 4),)

def test_two_modules(export_and_verify):
    for module in (torch.relu, torch.sigmoid):
        profile = export_and_verify(module, X).profile
        assert profile.min_ms <= profile.p50_ms <= profile.p90_ms
"""


def test_figures_reach_every_report_under_xdist(project, run_pytest):
    project.makepyfile(test_it=SOURCE)
    result = run_pytest("--profile", "--qnn-iterations=7", "-n1", "-rP", "--junitxml=junit.xml", "--html=page.html")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(
        ["measured on: emulator, not device latency; 7 runs after 5 warm-ups", "aten.relu.default *"]
    )
    result.stdout.fnmatch_lines(
        ["*qnn latency in ms, on the emulator: not device latency*", "*test_two_modules #2 *emulator*"]
    )
    junit = {entry.get("name"): entry.get("value") for entry in ElementTree.parse("junit.xml").iter("property")}
    first, second = json.loads((project.path / "qnn-artifacts/profile.json").read_text())["profiles"]
    assert (float(junit["qnn.latency_p50_ms"]), float(junit["qnn.latency_p50_ms.2"])) == (
        first["p50_ms"],
        second["p50_ms"],
    )
    assert sum(first["op_cycles"].values()) == pytest.approx(first["accelerator_cycles"])
    assert 0 < first["accelerator_ms"] < first["p90_ms"]
    page = (project.path / "page.html").read_text()
    assert "accuracy: HTP against float" in page and "latency: min" in page


def test_profiling_still_verifies(project, run_pytest):
    project.makepyfile(
        "import torch\ndef test_it(export_and_verify): export_and_verify(lambda x: 2.0**x, torch.arange(-1.0, 3))"
    )
    run_pytest("--profile").stdout.fnmatch_lines(["*OutputMismatch*"])


def test_the_gate(project, run_pytest):
    project.makepyfile(test_it=SOURCE)
    path = project.path / "base.json"
    run_pytest("--qnn-save-baseline=base.json").assert_outcomes(passed=1)
    run_pytest("--qnn-save-baseline=base.json", "--soc=v73").assert_outcomes(passed=1)
    saved = json.loads(path.read_text())
    assert list(saved["entries"]) == ["SM8550/emulator", "SM8750/emulator"]

    def against(milliseconds):
        for entry in saved["entries"]["SM8750/emulator"].values():
            entry.update(p50_ms=milliseconds, iqr_ms=0, toolchain=entry["toolchain"] | {"qnn": "2.37.0"})
        path.write_bytes(json.dumps(saved, indent=2).replace("\n", "\r\n").encode("utf-8-sig"))
        return run_pytest("--qnn-baseline=base.json", "--qnn-iterations=1")

    against(1e6).assert_outcomes(passed=1)
    nothing = run_pytest("--qnn-baseline=base.json", "--qnn-profile-level=2")
    assert (nothing.ret, "nothing was compared" in nothing.stdout.str()) == (1, True)
    against(1e-6).stdout.fnmatch_lines(
        ["*LatencyError*slower than its baseline*toolchain changed: qnn 2.37.0 -> 2.51*"]
    )


def test_a_gate_that_saw_no_profile_fails(project, run_pytest):
    project.makepyfile("def test_it(qnn_soc): pass")
    saved = '{"format": "pytest-qnn baseline", "version": 1, "entries": {"SM8750/emulator": {}}}'
    (project.path / "base.json").write_text(saved)
    for flag in ("--qnn-baseline=base.json", "--qnn-save-baseline=base.json"):
        result = run_pytest(flag)
        assert (result.ret, "no test was profiled" in result.stdout.str()) == (1, True)
    run_pytest("--qnn-profile-json=new.json").stdout.fnmatch_lines(["*wrote nothing. Add --profile*"])
    run_pytest("--qnn-profile-json=base.json").stderr.fnmatch_lines(["*base.json holds something else*"])


def test_an_emulator_baseline_is_never_used_for_a_device(rig, project, run_pytest):
    project.makepyfile(test_it=SOURCE)
    run_pytest("--qnn-save-baseline=base.json")
    result = run_pytest("--qnn-baseline=base.json", "--device", rig.add().serial)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*has figures for SM8750/emulator, and none for SM8750/device*"])


def test_a_budget_applies_on_devices_only(rig, project, run_pytest):
    project.makepyfile(
        """
        import torch
        def test_it(export_and_verify):
            export_and_verify(torch.relu, torch.linspace(-1, 1, 12).view(3, 4), max_latency_ms=1e-6)
        """
    )
    for flags in ([], ["--qnn-compile-only"]):
        result = run_pytest(*flags)
        result.assert_outcomes(passed=1)
        result.stdout.fnmatch_lines(
            [
                "note: *test_it: max_latency_ms was not applied: the budget of 1e-06 ms needs a device",
                "warning: max_latency_ms was not applied to 1 program, since this run has no device",
            ]
        )
    result = run_pytest("--device", rig.add().serial)
    assert "not applied" not in result.stdout.str()
    result.stdout.fnmatch_lines(
        ["*LatencyError*over its budget*", "*device 127.0.0.1:*, thermal light; 100 runs after 10*"]
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "is damaged"),
        ("[]", "not a pytest-qnn baseline"),
        ('{"format": "pytest-qnn baseline", "version": 3}', "Upgrade pytest-qnn"),
        (
            '{"format": "pytest-qnn baseline", "version": 1, "entries": {"a": {"b": {}}}}',
            "is damaged at entries.a.b.min_ms: Field required",
        ),
    ],
    ids=["cut", "foreign", "newer", "edited"],
)
def test_a_bad_baseline_is_refused_and_kept(project, run_pytest, content, message):
    (project.path / "base.json").write_text(content)
    run_pytest("--qnn-save-baseline=base.json").stderr.fnmatch_lines([f"*{message}*"])
    assert (project.path / "base.json").read_text() == content


@pytest.mark.parametrize(
    ("p50", "iqr", "slower"), [(10.9, 0, False), (11.1, 0, True), (12, 1.5, False), (13, 1.5, True), (30, 99, True)]
)
def test_slower_means_beyond_the_threshold_and_the_noise(p50, iqr, slower):
    before = {"p50_ms": 10, "iqr_ms": 0, "level": 2, "device": None, "toolchain": {}}
    assert compare(before | {"p50_ms": p50, "min_ms": p50 / 2, "iqr_ms": iqr}, before, "p50:10%").slower == slower
