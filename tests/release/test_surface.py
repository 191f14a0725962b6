"""The names that a released manual showed. Programs that use them must keep working, so none is ever removed."""

import contextlib
import inspect
import pkgutil
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import pytest_qnn
from pytest_qnn.cli import main
from pytest_qnn.etdump import ETDump

ERRORS = """DeviceError ExecutionError ExportError InputError LatencyError LoweringError NotDelegated OutputMismatch
QuantizeError SetupError UnsupportedPrecision"""
OTHER_NAMES = """Accuracy Cost Culprit ExportAndVerify Execution Fault Inspection Layer Profile Program Result
etdump.ETDumpError cases.among cases.bools cases.cases
cases.constant cases.distinct cases.fault cases.given cases.indices cases.integers cases.randn cases.ranks cases.refusal
cases.tensor cases.uniform cases.weights"""
# `...` is a default whose value the manual did not show.
QUANTIZING = "precision=..., per_channel=True, block_size=32, observer=..., quantizer=..."
LOWERING = "precision=..., allow_cpu=..., compiler_options=..."
JUDGING = "check=..., more_inputs=..., max_latency_ms=..."
CHECK = "*, against='float', reason=..."
SIGNATURES = {
    "Agreement": "share, top=1, dim=-1, *, output=0",
    "Close": f"rtol=..., atol=..., {CHECK}",
    "Cosine": f"minimum, {CHECK}",
    "Metric": "function, at_least",
    "Sqnr": f"db, {CHECK}",
    "Steps": "count, *, against='quantized', reason=...",
    "apply_workarounds": f"module, inputs, *, soc, {QUANTIZING}, calibration=..., layer_precision=...",
    "export_and_verify": "module, inputs, kwargs=None, *, soc",
    "Pipeline": "soc",
    "Pipeline.close": "self",
    "Pipeline.export_and_verify": f"self, module, inputs, kwargs=None, *, {QUANTIZING}, calibration=..., "
    "allow_cpu=..., allow_float=..., allow_inexact=..., workarounds=False, layer_precision=..., compiler_options=..., "
    f"lowering_options=..., dynamic_shapes=..., feedback=..., steps=..., {JUDGING}",
    "Pipeline.inspect": "self, module, inputs",
    "Pipeline.lower": f"self, module, inputs=..., *, {LOWERING}, lowering_options=...",
    "Pipeline.lower_with": f"self, recipe, *, {LOWERING}",
    "Pipeline.prepare": f"self, module, inputs, kwargs=None, *, {QUANTIZING}, qat=False, "
    "layer_precision=..., workarounds=False, dynamic_shapes=...",
    "Pipeline.quantize": "self, prepared, calibration=(), *, allow_float=()",
    "Pipeline.run": "self, program, inputs, *, debug_buffer_size=0",
    "Pipeline.verify": "self, program, module, inputs, kwargs=None, *, quantized=None, method='forward', "
    f"precision=..., allow_cpu=..., allow_inexact=..., feedback=..., steps=..., {JUDGING}",
    "Pipeline.verify_pass": "self, graph_pass, module, inputs, *, removes=..., adds=..., marks=...",
    "etdump.ETDump": "source, debug_buffer=None, *, clock='ns'",
    **{f"etdump.ETDump.{name}": "self, warmup=0" for name in ("events", "executions", "ops", "partitions", "summary")},
}
FIELDS = {
    "result": """outputs all_outputs diverged_at soc precision device target ops partitions cpu_ops accuracy layers
    notes workarounds profile program""",
    "accuracy": "sqnr_db backend_sqnr_db quantization_sqnr_db max_error max_steps top1_agreement",
    "layer": "op module location sqnr_db sqnr_so_far_db checked error",
    "program": "pte log partitions delegated_ops cpu_ops achieved_precision cached cost",
    "cost": "size_bytes read_bytes write_bytes spill_bytes fill_bytes",
    "profile": """min_ms p50_ms p90_ms mean_ms stdev_ms iqr_ms load_ms accelerator_ms accelerator_cycles framework_ms
    layer_cycles op_cycles target device thermal""",
    "execution": "outputs log etdump debug_buffer",
    "inspection": "faults cpu_ops errors",
    "error": "culprit faults ops",
    "culprit": "op module location shapes quantization reason",
    "fault": "id symptom workaround cause op module location",
    "dump_run": "events outputs intermediates",
    "dump_row": "name instruction_id unit stats",
    "dump_summary": "total ops framework load",
}
FIXTURES = "export_and_verify qnn_device qnn_golden qnn_pipeline qnn_precision qnn_soc"
MARKERS = {
    "qnn_requires": "htp='>=v68', device=False, fp16=True, vtcm_mb=2, program='sh', reason='r'",
    "qnn_xfail": "raises=KeyError, reason='r', htp='v68', precision='fp16', target='emulator', match='m', "
    "qnn='2.51', executorch='>=1.6,<1.8'",
    "qnn_settings": "timeout=60, no_diagnosis=True, shared_buffer=False, performance_mode='burst', profile=True, "
    "iterations=2, warmup=1, profile_level=2, max_slowdown='p50:10%', no_cache=False, outputs_only=False",
    "qnn_extended": "",
}
SETTINGS = """soc precision compile_only timeout seed extended artifacts_dir outputs_only no_diagnosis device build_dir
device_soc device_target device_dir adb_server adb_timeout against_emulator shared_buffer performance_mode profile
iterations warmup profile_level profile_json save_baseline baseline max_slowdown save_programs no_cache cache_dir
cache_size no_speedups update_golden golden_dir report"""
COMMANDS = {
    "coverage": "",
    "doctor": "--device --device-target",
    "etdump": "--format --output --warmup",
    "faults": "--script",
    "fuzz": "--minutes --source --no-catalogue -n --precision --seed --output",
    "report": "--output --compare --max-sqnr-drop --max-slowdown",
    "run": "--device --input-list --output --profile --profile-level",
    "socs": "",
    "suite": "",
    "watch": "",
}
PROPERTIES = """target latency_min_ms latency_p50_ms latency_p90_ms latency_mean_ms latency_stdev_ms latency_iqr_ms
load_ms accelerator_ms framework_ms accelerator_cycles cycles.aten_relu_default size_bytes read_bytes write_bytes
spill_bytes fill_bytes"""


def find(name):
    return pkgutil.resolve_name(f"pytest_qnn.{name}")


def test_names():
    names = {*ERRORS.split(), *OTHER_NAMES.split(), *SIGNATURES}
    assert {name for name in names if "." not in name} <= set(pytest_qnn.__all__)
    assert all(map(find, names))
    assert all(issubclass(find(name), pytest_qnn.QnnError) for name in ERRORS.split())


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_released_call_still_binds(name):
    old = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    new = inspect.signature(find(name)).parameters

    def positional(parameters):
        return [each.name for each in parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD]

    def required(parameters):
        named = [each for each in parameters.values() if each.kind is not each.VAR_KEYWORD]
        return {each.name for each in named if each.default is each.empty}

    assert old.keys() <= new.keys()
    assert positional(new)[: len(positional(old))] == positional(old)
    assert required(new) <= required(old)
    shown = {key: each.default for key, each in old.items() if each.default not in (..., each.empty)}
    assert {key: new[key].default for key in shown} == shown


def test_what_is_returned_keeps_its_fields(clean_environment):
    x = torch.linspace(-1, 1, 8)
    with contextlib.closing(pytest_qnn.Pipeline("SM8750")) as pipeline:
        result = pipeline.export_and_verify(torch.relu, x, profile=True)
        execution = pipeline.run(result.program, x)
        inspection = pipeline.inspect(lambda x: 2.0**x, x)
        with pytest.raises(pytest_qnn.NotDelegated) as caught:
            pipeline.export_and_verify(torch.erf, x, precision="fp16")
    dump = ETDump(Path(__file__).with_name("version1") / "etdump.etdp")
    returned = {
        "result": result,
        "accuracy": result.accuracy,
        "layer": result.layers[0],
        "program": result.program,
        "cost": result.program.cost,
        "profile": result.profile,
        "execution": execution,
        "inspection": inspection,
        "error": caught.value,
        "culprit": caught.value.culprit,
        "fault": inspection.faults[0],
        "dump_run": dump.runs[0],
        "dump_row": dump.ops()[0],
        "dump_summary": dump.summary(),
    }
    assert [(kind, name) for kind in FIELDS for name in FIELDS[kind].split() if not hasattr(returned[kind], name)] == []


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
    flags.append("--qnn-save-baseline=baseline.json")
    run_pytest(*flags, "--junitxml=junit.xml").assert_outcomes(passed=1)
    found = {each.get("name") for each in ElementTree.parse(project.path / "junit.xml").iter("property")}
    assert {f"qnn.{name}{suffix}" for name in PROPERTIES.split() for suffix in ("", ".2")} <= found
