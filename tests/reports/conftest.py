"""Real runs, each made once: one of single ops with every outcome, as six jobs, and two of a user's models."""

import json
import shutil
from pathlib import Path

import pytest

from pytest_qnn.cli import main
from pytest_qnn.socs import FLAGSHIPS, find_soc

LAPTOP = {"width": 1280, "height": 800}
PHONE = {"width": 375, "height": 667}
HOSTILE = "=1+1 </script><img src=x onerror=alert(1)> | [a](b) @all"
SOURCE = f"""
import pytest, torch
from pytest_qnn import OutputMismatch

def test_relu(export_and_verify, qnn_precision):
    export_and_verify(torch.relu, torch.linspace(-1, 1, 12).view(3, 4))

def test_pad(export_and_verify):
    export_and_verify(torch.nn.ConstantPad2d(1, 4.5), torch.rand(1, 2, 4, 4), no_diagnosis=True)

@pytest.mark.qnn_xfail(raises=OutputMismatch, reason="2 ** 1 comes out as 0")
def test_pow(export_and_verify):
    export_and_verify(lambda x: 2.0**x, torch.arange(-1.0, 3))

@pytest.mark.parametrize("text", [{HOSTILE!r}])
def test_text(qnn_soc, text):
    pytest.skip(text)
"""
# Since the earlier run, one model has grown, one is checked less, one broke, and a failing test is new.
MODELS = """
import os, pytest, torch, torch.nn.functional as F
from torch import nn
from pytest_qnn import Agreement, OutputMismatch

LATER = bool(os.environ["LATER"])

def test_classifier(export_and_verify, qnn_precision):
    torch.manual_seed(0)  # the same model at each precision
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(576, 10))
    first, *rest = torch.randn(8, 1, 3, 8, 8)
    export_and_verify(model, first, more_inputs=rest, check=Agreement(0.7))

def test_tagger(export_and_verify):
    first, *rest = torch.randn(6, 4, 16)
    export_and_verify(nn.Linear(16, 4), first, more_inputs=rest, **({"target_calls": 2} if LATER else {}))

def test_gate(qnn_pipeline):  # for its mean, all of a 3 MB tensor must be held at once
    up, down = nn.Conv2d(8, 256, 1), nn.Conv2d(256, 8, 1)
    gate = (lambda y: y * y.mean((2, 3), keepdim=True)) if LATER else torch.sigmoid
    x = torch.randn(1, 8, 112, 112)
    qnn_pipeline.lower(qnn_pipeline.quantize(qnn_pipeline.prepare(lambda x: down(gate(up(x))), x), [x]), x)

def decoder(size):
    return lambda x: F.interpolate(x.relu(), (size, size)).exp()

def test_decoder(export_and_verify):
    export_and_verify(decoder(7 if LATER else 10), torch.randn(1, 2, 5, 5), no_diagnosis=True)

def test_rewritten(export_and_verify):
    export_and_verify(decoder(7), torch.randn(1, 2, 5, 5), workarounds=True)

def test_pad(export_and_verify):
    export_and_verify(nn.ConstantPad2d(1, 4.5), torch.rand(1, 2, 4, 4), no_diagnosis=True)

@pytest.mark.qnn_xfail(raises=OutputMismatch, reason="2 ** 1 comes out as 0")
def test_pow(export_and_verify):
    export_and_verify(lambda x: 2.0**x, torch.arange(-1.0, 3))

if LATER:
    def test_erf(export_and_verify):
        export_and_verify(torch.erf, torch.randn(8), precision="fp16", no_diagnosis=True)
"""
PROFILED = ("--profile", "--qnn-iterations=3", "--qnn-warmup=0")


@pytest.fixture(scope="session")
def made():
    return {}


@pytest.fixture
def results_of(project, run_pytest, made):
    """The results of a run, which is made only the first time that it is asked for."""

    def run(name, source, *arguments):
        if name not in made:
            project.makepyfile(test_it=source)
            run_pytest(*arguments, *PROFILED, "--qnn-report=made")
            made[name] = Path("made/results.json").read_text()
        return json.loads(made[name])

    return run


def store(folder, document):
    Path(folder).mkdir()
    Path(folder, "results.json").write_text(json.dumps(document))
    return folder


@pytest.fixture
def jobs(results_of):
    """A folder for each HTP version, as its job would leave it."""
    document = results_of("ops", SOURCE, "--soc=all", "--qnn-precision=8a8w,fp16")
    return [
        store(version, document | {"results": [row for row in document["results"] if row["soc"] == find_soc(version)]})
        for version in FLAGSHIPS
    ]


@pytest.fixture
def compared(results_of, monkeypatch):
    """The arguments that compare the models' later run with their earlier one."""
    for name in ("earlier", "later"):
        monkeypatch.setenv("LATER", "1" if name == "later" else "")
        store(name, results_of(name, MODELS, "--soc=SM8750,SSG2115P", "--qnn-precision=8a8w,16a8w"))
    return ["later", "--compare", "earlier", "--max-slowdown=traffic:5%"]


@pytest.fixture
def edited(jobs):
    """A copy of the v79 job under another name, with its records changed."""

    def edit(name, change):
        document = json.loads(Path("v79/results.json").read_text())
        return store(name, document | {"results": change(document["results"])})

    return edit


@pytest.fixture
def report(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main(["report", *arguments])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="could not import playwright: pip install playwright")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs the program chromium: apt install chromium")
    with api.sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        yield browser


@pytest.fixture
def open_page(browser, report):
    """Merge folders and open their page, offline, in a laptop's window or another. No script may fail in it."""
    surprises = []
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: surprises.append(error))
        page.on("dialog", lambda dialog: surprises.append(dialog))
        page.on("request", lambda request: request.url.endswith("index.html") or surprises.append(request))

        def open_merged(*arguments, status=0, at="", window=LAPTOP):
            assert report(*arguments, "-o", "merged")[0] == status
            page.set_viewport_size(window)
            page.goto(f"{Path('merged/index.html').absolute().as_uri()}#{at}")
            return page

        yield open_merged
    assert surprises == []
