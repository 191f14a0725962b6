"""ResNet-50 at 8a8w as whole processes, beside the stock path: `python -m benchmarks.model`. It needs `.[models]`."""

import sys

from benchmarks import harness


def verify(path: str) -> None:
    from benchmarks import stock
    from pytest_qnn import export_and_verify
    from tests.models import zoo

    model, inputs = zoo.resnet50()
    example, *calibration = [tuple(inputs(number).values()) for number in range(9)]
    if path == "stock":
        stock.lower_and_run(model, example, "SM8750", "8a8w", calibration)
    else:
        export_and_verify(model, example, soc="SM8750", calibration=calibration, no_cache=True)


def main() -> None:
    with harness.scratch() as folder:
        harness.run(folder, "-c", "from tests.models import zoo; zoo.resnet50()")  # the download is not timed
        stock, plugin = (harness.run(folder, "-m", "benchmarks.model", path) for path in ("stock", "plugin"))
    for name, finished in (("stock", stock), ("plugin", plugin)):
        print(f"{name}: {finished.seconds:.0f} s, largest process {finished.peak_gb:.1f} GB")
    print(f"the plugin takes {plugin.seconds / stock.seconds:.2f} times the stock path's time")


if __name__ == "__main__":
    verify(sys.argv[1]) if sys.argv[1:] else main()
