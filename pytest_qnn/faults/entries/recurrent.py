"""Faults of recurrent layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pytest_qnn.errors import NotDelegated, QuantizeError
from pytest_qnn.faults.deferred import F, OpView, Tensor, fx, nn, torch
from pytest_qnn.faults.entry import QUANTIZED, Entry
from pytest_qnn.faults.rewrite import Replacement, Unsupported
from pytest_qnn.faults.symptoms import IN_FLOAT, WRONG_TYPES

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


def _rnn_step(activation: str, projected: Tensor, state: _State, weight: Tensor, bias: Tensor) -> _State:
    return [getattr(projected + (F.linear(state[0], weight, bias) if state else bias), activation)()]


_STEPS: dict[str, Callable[[Tensor, _State, Tensor, Tensor], _State]] = {
    "gru": _gru_step,
    "lstm": _lstm_step,
    "rnn_relu": partial(_rnn_step, "relu"),
    "rnn_tanh": partial(_rnn_step, "tanh"),
}


def _stored_weights(op: OpView, nodes: Sequence[fx.Node]) -> list[Tensor]:
    """The two weights and the two biases of one direction of one layer. A missing bias is zeros."""
    if not op.context.varying.isdisjoint(nodes):
        raise Unsupported("its weights depend on the inputs or on state")
    weights = [op.context.value_of(node).detach().clone() for node in nodes]
    return weights + [torch.zeros(len(weights[0])) for _ in range(4 - len(weights))]


def _start(op: OpView) -> Callable[[Any], _State]:
    """Return a function from the argument `hx` to the first state."""

    def listed(hx: Any) -> Any:
        return hx if op.name.startswith("lstm") else [hx]

    from_zero = not any(node in op.context.varying or op.context.value_of(node).any() for node in listed(op["hx"]))
    return (lambda _: []) if from_zero else listed


def _spell_out_a_cell(op: OpView) -> Replacement:
    nodes = [op[name] for name in ("w_ih", "w_hh", "b_ih", "b_hh") if op[name]]
    from_input, from_state, input_bias, state_bias = _stored_weights(op, nodes)
    step, start = _STEPS[op.name.removesuffix("_cell")], _start(op)

    def run(input: Tensor, hx: Any, **_: Any) -> Any:
        state = step(F.linear(input, from_input, input_bias), start(hx), from_state, state_bias)
        return state if op.name == "lstm_cell" else state[0]

    return run


def _unroll(op: OpView) -> Replacement:
    """No tensor goes into two cats. Each cat sets its operands' ranges, and the second would spoil the first's."""
    if op.name.endswith("_cell"):
        return _spell_out_a_cell(op)
    directions = 2 if op["bidirectional"] else 1
    count = 4 if op["has_biases"] else 2
    if op.overload != "input" or len(op["params"]) != count * directions * op["num_layers"]:
        raise Unsupported("it has a packed sequence or a projection")
    weights = [_stored_weights(op, op["params"][at : at + count]) for at in range(0, len(op["params"]), count)]
    step, start = _STEPS[op.name], _start(op)
    time = int(op["batch_first"])
    steps, batch = op.shape()[time], op.shape()[1 - time]

    def one_way(x: Tensor, number: int, state: _State) -> tuple[list[Tensor], _State]:
        from_input, from_state, input_bias, state_bias = weights[number]
        projected = F.linear(x, from_input, input_bias)
        order = -1 if number % directions else 1
        results = []
        for position in range(steps)[::order]:
            state = step(projected.select(time, position), state, from_state, state_bias)
            results.append(state[0])
        return results[::order], state

    def run(input: Tensor, hx: Any, **_: Any) -> Any:
        ends = []
        for first in range(0, len(weights), directions):
            ways = [one_way(input, n, [each[n] for each in start(hx)]) for n in range(first, first + directions)]
            in_order = [results[position] for position in range(steps) for results, _ in ways]
            joined = torch.cat(in_order, 1).view(batch, steps * directions, -1)
            last = (steps - 1) * directions, 1  # where each direction ends
            ends += [(joined[:, at], *state[1:]) for at, (_, state) in zip(last, ways, strict=False)]
            input = joined.view(batch, steps, -1)
            input = input if time else input.transpose(0, 1)
        return input, *(torch.cat(states).view(len(ends), batch, -1) for states in zip(*ends, strict=True))

    return run


LSTM_QUANTIZED = Entry(
    "lstm-quantized",
    " ".join(f"{name} {name}_cell" for name in _STEPS),
    "the ops that a recurrent layer or cell is unrolled into get floats where they should get integers",
    "unroll it in `forward`, with `F.linear`, `sigmoid` and `tanh` for each step",
    precisions=QUANTIZED,
    errors=(NotDelegated, QuantizeError),
    says=f"{WRONG_TYPES}|{IN_FLOAT}",
    cause="it is unrolled only after quantization",
    rewrite=_unroll,
    example=lambda: (nn.LSTM(8, 4), torch.randn(3, 1, 8)),
)
