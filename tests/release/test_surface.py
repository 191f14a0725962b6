"""The public surface of every release. Programs that use it must keep working, so entries are only ever added."""

import dataclasses
import inspect
import pkgutil
import re
from xml.etree import ElementTree

import pytest

import pytest_qnn
from pytest_qnn.cli import main

ERRORS = {
    "DeviceError": "device",
    "ExecutionError": "run",
    "ExportError": "export",
    "InputError": "input",
    "LatencyError": "profile",
    "LoweringError": "lower",
    "NotDelegated": "partition",
    "OutputMismatch": "compare",
    "QnnError": "verify",
    "QuantizeError": "quantize",
    "SetupError": "setup",
    "UnsupportedPrecision": "input",
}
QUANTIZING = "precision=None, per_channel=True, block_size=32, observer=None, quantizer=None"
LOWERING = "precision=None, allow_cpu=(), compiler_options=None"
JUDGING = "check=None, more_inputs=(), max_latency_ms=None, **settings"
CHECK = "*, against='float', reason=''"
SIGNATURES = {
    "Close": f"rtol=0.0, atol=0.0, {CHECK}",
    "Cosine": f"minimum, {CHECK}",
    "Sqnr": f"db, {CHECK}",
    "Steps": "count, *, against='quantized', reason=''",
    "NotDelegated": "message, *, ops=None, log=''",
    "OutputMismatch": "message, *, blame='backend'",
    "QnnError": "message, *, log=''",
    "Program": "pte, soc, precision, partitions, cpu_ops=(), delegated_ops=(), achieved_precision='unknown', log='', "
    "cached=False",
    "Result": "outputs, soc, precision, target, partitions, cpu_ops, accuracy, profile, program, ops=(), device=None",
    "export_and_verify": "module, inputs, kwargs=None, *, soc, **options",
    "Pipeline": "soc, **settings",
    "Pipeline.close": "self",
    "Pipeline.export_and_verify": f"self, module, inputs, kwargs=None, *, {QUANTIZING}, calibration=None, "
    f"allow_cpu=(), allow_float=(), compiler_options=None, lowering_options=None, dynamic_shapes=None, {JUDGING}",
    "Pipeline.lower": f"self, module, inputs=None, *, {LOWERING}, lowering_options=None",
    "Pipeline.lower_with": f"self, recipe, *, {LOWERING}",
    "Pipeline.prepare": f"self, module, inputs, kwargs=None, *, {QUANTIZING}, qat=False",
    "Pipeline.quantize": "self, prepared, calibration=()",
    "Pipeline.run": "self, program, inputs, *, method='forward', debug_buffer_size=0",
    "Pipeline.verify": "self, program, module, inputs, kwargs=None, *, quantized=None, method='forward', "
    f"precision=None, allow_cpu=(), {JUDGING}",
    "etdump.ETDump": "source, debug_buffer=None, *, clock='ns'",
    **{f"etdump.ETDump.{name}": "self, warmup=0" for name in ("events", "executions", "ops", "partitions", "summary")},
    "etdump.Event": "name, value, unit, start, instruction_id, delegated",
    "etdump.Row": "name, instruction_id, unit, stats",
    "etdump.Run": "name, events, outputs, intermediates",
    "etdump.Stats": "runs, min, p50, p90, max, mean, stdev, iqr",
    "etdump.Summary": "unit, total, ops, framework, load",
}
FIELDS = {
    "records.Accuracy": "sqnr_db backend_sqnr_db quantization_sqnr_db max_error max_steps",
    "records.Culprit": "op module location shapes quantization reason",
    "records.Profile": "target device thermal warmup iterations level min_ms p50_ms p90_ms mean_ms stdev_ms iqr_ms "
    "load_ms accelerator_ms framework_ms accelerator_cycles op_cycles",
    "targets.base.Execution": "outputs log target etdump debug_buffer device thermal",
}
FIXTURES = "export_and_verify qnn_device qnn_golden qnn_pipeline qnn_precision qnn_soc"
MARKERS = {
    "qnn_requires": "htp='>=v68', device=False, fp16=True, vtcm_mb=2, program='sh', reason='r'",
    "qnn_xfail": "raises=KeyError, reason='r', htp='v68', precision='fp16', target='emulator', match='m'",
    "qnn_settings": "timeout=60, no_diagnosis=True, shared_buffer=False, performance_mode='burst', profile=True, "
    "iterations=2, warmup=1, profile_level=2, max_slowdown='p50:10%', no_cache=False",
    "qnn_extended": "",
}
SETTINGS = """soc precision compile_only timeout seed extended artifacts_dir no_diagnosis device build_dir device_soc
device_target device_dir adb_server adb_timeout shared_buffer performance_mode profile iterations warmup profile_level
profile_json save_baseline baseline max_slowdown no_cache cache_dir cache_size no_speedups update_golden
golden_dir report"""
TARGET = (
    "--soc --device --build-dir --device-soc --device-target --device-dir --adb-server --adb-timeout "
    "--shared-buffer --performance-mode"
)
COMMANDS = {
    "coverage": "--golden-dir",
    "doctor": f"{TARGET} --timeout",
    "etdump": "--format -o --output --warmup --clock",
    "report": "-o --output --compare --max-sqnr-drop --max-slowdown",
    "run": f"{TARGET} --timeout -i --input-list --input_list -o --output --method --profile "
    "--iterations --warmup --profile-level",
    "socs": "",
}
PROPERTIES = """soc target precision sqnr_db latency_min_ms latency_p50_ms latency_p90_ms latency_mean_ms
latency_stdev_ms latency_iqr_ms load_ms accelerator_ms framework_ms accelerator_cycles iterations
cycles.aten_relu_default"""


def find(name):
    return pkgutil.resolve_name(f"pytest_qnn.{name}")


def test_names():
    assert {*ERRORS, *(name for name in SIGNATURES if "." not in name)} <= set(pytest_qnn.__all__)
    assert {"MAX_BYTES", "ETDump", "ETDumpError", "Event", "Row", "Run", "Stats", "Summary"} <= {
        *find("etdump").__all__
    }


@pytest.mark.parametrize(("name", "stage"), ERRORS.items())
def test_an_error_keeps_its_stage_and_its_attributes(name, stage):
    error = find(name)("text")
    assert (isinstance(error, pytest_qnn.QnnError), error.stage, error.message) == (True, stage, "text")
    extra = {"NotDelegated": {"ops"}, "OutputMismatch": {"blame", "culprit", "result"}}.get(name, set())
    assert {"log", "precision", "where", "artifacts", "rerun", *extra} <= set(dir(error))


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_released_call_still_binds(name):
    old = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    new = inspect.signature(find(name)).parameters

    def positional(parameters):
        return [each.name for each in parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD]

    assert positional(new)[: len(positional(old))] == positional(old)
    assert {key: new[key].default for key in old} == {key: each.default for key, each in old.items()}
    assert [key for key in new.keys() - old if new[key].default is inspect.Parameter.empty] == []


@pytest.mark.parametrize("name", FIELDS)
def test_what_is_returned_keeps_its_fields(name):
    assert set(FIELDS[name].split()) <= {field.name for field in dataclasses.fields(find(name))}


def test_flags_and_ini_keys(project, run_pytest):
    words = set(re.findall(r"[\w-]+", run_pytest("--help").stdout.str()))
    assert {f"qnn_{name}" for name in SETTINGS.split()} <= words
    assert {f"--qnn-{name}".replace("_", "-") for name in SETTINGS.split()} <= words


@pytest.mark.parametrize("command", COMMANDS)
def test_commands(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert {"--help", *COMMANDS[command].split()} <= set(re.findall(r"[\w-]+", capsys.readouterr().out))


def test_fixtures_markers_short_flags_and_junit_properties(project, run_pytest):
    marks = "".join(f"@pytest.mark.{name}({keywords})\n" for name, keywords in MARKERS.items())
    project.makepyfile(
        f"import pytest, torch\n{marks}def test_it({', '.join(FIXTURES.split())}):\n"
        "    assert (qnn_soc, qnn_soc.htp, qnn_soc.vtcm_mb, qnn_soc.fp16) == ('SM8750', 79, 8, True)\n"
        "    for _ in range(2): export_and_verify(torch.relu, torch.linspace(-1, 1, 8))"
    )
    flags = ["--soc", "SM8750", "--profile", "--qnn-precision=8a8w", "--qnn-extended", "--strict-markers"]
    run_pytest(*flags, "--junitxml=junit.xml").assert_outcomes(passed=1)
    found = {each.get("name") for each in ElementTree.parse(project.path / "junit.xml").iter("property")}
    assert {f"qnn.{name}{suffix}" for name in PROPERTIES.split() for suffix in ("", ".2")} <= found
