"""Faults of recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pytest_qnn.faults.deferred import F, OpView, Tensor, nn, torch
from pytest_qnn.faults.entry import QUANTIZED, Entry
from pytest_qnn.faults.rewrite import Replacement, Unsupported
from pytest_qnn.faults.symptoms import TYPES_REFUSED

# The hidden state, and for an LSTM the cell's. It is empty at the start if it starts from zeros.
_State = Sequence["Tensor"]


def _lstm_step(projected: Tensor, state: _State, weight: Tensor, bias: Tensor) -> _State:
    enter, forget, new, leave = (projected + (F.linear(state[0], weight, bias) if state else bias)).chunk(4, -1)
    cell = enter.sigmoid() * new.tanh()
    cell = forget.sigmoid() * state[1] + cell if state else cell
    return leave.sigmoid() * cell.tanh(), cell


def _gru_step(projected: Tensor, state: _State, weight: Tensor, bias: Tensor) -> _State:
    reset, keep, new = projected.chunk(3, -1)
    old_reset, old_keep, old_new = (F.linear(state[0], weight, bias) if state else bias).chunk(3, -1)
    fresh = (new + (reset + old_reset).sigmoid() * old_new).tanh()
    return [fresh + (keep + old_keep).sigmoid() * (state[0] - fresh if state else -fresh)]


def _unroll(op: OpView) -> Replacement:
    directions = 2 if op["bidirectional"] else 1
    if op.overload != "input" or len(op["params"]) != 4 * directions * op["num_layers"]:
        raise Unsupported("it has a packed sequence, a projection or no biases")
    if not op.context.varying.isdisjoint(op["params"]):
        raise Unsupported("its weights depend on the inputs or on state")
    weights = [x.detach().clone() for x in op.value("params")]
    step = _lstm_step if op.name == "lstm" else _gru_step
    time = int(op["batch_first"])
    starts = op["hx"] if op.name == "lstm" else [op["hx"]]
    from_zero = not any(node in op.context.varying or op.context.value_of(node).any() for node in starts)

    def one_way(x: Tensor, number: int, state: _State) -> tuple[Tensor, _State]:
        from_input, from_state, input_bias, state_bias = weights[4 * number : 4 * number + 4]
        projected = F.linear(x, from_input, input_bias)
        order = -1 if number % directions else 1
        results = []
        for position in range(x.shape[time])[::order]:
            state = step(projected.select(time, position), state, from_state, state_bias)
            results.append(state[0].unsqueeze(time))
        return torch.cat(results[::order], time), state

    def run(input: Tensor, hx: Any, **_: Any) -> Any:
        given = [] if from_zero else hx if op.name == "lstm" else [hx]
        ends = []
        for first in range(0, len(weights) // 4, directions):
            ways = [one_way(input, n, [each[n] for each in given]) for n in range(first, first + directions)]
            input = torch.cat([result for result, _ in ways], -1) if ways[1:] else ways[0][0]
            ends += [state for _, state in ways]
        return input, *(torch.cat([each.unsqueeze(0) for each in states]) for states in zip(*ends, strict=True))

    return run


LSTM_QUANTIZED = Entry(
    "lstm-quantized",
    "lstm gru",
    "the ops that an LSTM or a GRU is unrolled into get floats where they should get integers",
    "unroll it in `forward`, with `F.linear`, `sigmoid` and `tanh` for each step",
    precisions=QUANTIZED,
    **TYPES_REFUSED,
    cause="it is unrolled only after quantization",
    rewrite=_unroll,
    example=lambda: (nn.LSTM(8, 4), torch.randn(3, 1, 8)),
)
