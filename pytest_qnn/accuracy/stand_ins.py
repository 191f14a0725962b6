"""`target_calls`: which calls run on the target, and whether the fake-quantized module may stand in for the others."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pytest_qnn.accuracy.difference import Difference
from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.accuracy.floors import op_rule
from pytest_qnn.accuracy.input_coverage import CALLS_WITH_STATE
from pytest_qnn.accuracy.outputs import Output
from pytest_qnn.accuracy.tasks import Agreement
from pytest_qnn.graph.storage import LazySequence
from pytest_qnn.graph.tensors import Tensors

_AS_NEAR_DB = 3  # how much further from float than its stand-in the target may be


def choose_target_calls(expectation: Expectation, count: int) -> list[int]:
    """Return the numbers of the calls to run on the target.

    They are `count` of the user's: the first, the worst in simulation, and others spread over the rest. No call that an
    op needs to be exercised is left out, be it the user's or an added one. With state, a call needs all before it.
    """
    own = expectation.user_calls
    needed = {0, *expectation.covering, *range(len(own), len(expectation.floats))}
    if expectation.trace and expectation.trace.has_state:
        return list(range(len(expectation.floats))[: max(count, CALLS_WITH_STATE, max(needed) + 1)])
    worst = sorted(own, key=lambda call: _nearness(expectation, call))
    if count > 1:
        needed.add(worst[0])
    for call in [*(own[len(own) * part // count] for part in range(count)), *worst]:
        if len(needed.intersection(own)) < count:
            needed.add(call)
    return sorted(needed)


def with_stand_ins(expectation: Expectation, on_target: Sequence[int], outputs: Sequence[Tensors]) -> Sequence[Tensors]:
    """Each call's outputs: the target's for those in `on_target`, and else the fake-quantized module's."""
    positions = {call: position for position, call in enumerate(on_target)}
    return LazySequence(
        lambda call: outputs[positions[call]] if call in positions else expectation.references[call],
        range(len(expectation.floats)),
    )


def disagreement(expectation: Expectation, on_target: Sequence[int], outputs: Sequence[Tensors]) -> str:
    """Say how the target differed from the fake-quantized module, if it differed by too much for that to stand in."""
    calls = [call for call in on_target if call in expectation.user_calls]
    for index in range(len(outputs[0])):
        output = Output(expectation, outputs, index, calls)
        assert output.quantization
        is_as_near = output.overall.sqnr_db >= output.quantization.sqnr_db - _AS_NEAR_DB
        if output.is_float and not (
            is_as_near or op_rule(expectation.tolerances.activation_bits).passes(output.backend)
        ):
            return (
                f"output {index} reaches {output.overall.sqnr_db:.1f} dB against float on the target, and "
                f"{output.quantization.sqnr_db:.1f} dB in the fake-quantized module"
            )
        if not output.is_float and output.overall.differing > 2 * output.quantization.differing + 1:
            return f"output {index} differs from float's more often on the target than in the fake-quantized module"
    return ""


def _nearness(expectation: Expectation, call: int) -> tuple[float, float]:
    """How near the fake-quantized module is to float in one call: in its picks, and then in its worst SQNR."""
    got, want = expectation.references[call], expectation.floats[call]
    picks = [task.measure([got], [want]) for task in expectation.tasks if isinstance(task, Agreement)]
    return min(picks, default=1), min(
        (Difference(*pair).sqnr_db for pair in zip(got, want, strict=True)), default=math.inf
    )
