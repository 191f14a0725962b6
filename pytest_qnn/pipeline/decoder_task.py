"""`verify_decoder`: the Task of each method of a language model."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from pytest_qnn.accuracy.checks import as_checks
from pytest_qnn.accuracy.tasks import Perplexity
from pytest_qnn.errors import InputError
from pytest_qnn.graph.decoder import Decoder
from pytest_qnn.graph.storage import DiskBackedCalls
from pytest_qnn.pipeline.decoding import Forcing
from pytest_qnn.pipeline.stages import Stages
from pytest_qnn.pipeline.task import Task
from pytest_qnn.toolchain.size import refuse_too_many_weights


def decoder_task(stages: Stages, model: Any, tokens: Any, context: int, prompt: int, **options: Any) -> Task:
    """The decode method's task. Its `methods` has the prefill method's too, if there is a prompt."""
    if not (isinstance(context, int) and isinstance(prompt, int) and context >= 2 and prompt >= 0):
        raise InputError(f"context and prompt must be integers of at least 2 and 0, not {context!r} and {prompt!r}.")
    refuse_too_many_weights(model)
    with stages.progress("checking the model's cache"):
        decoder = Decoder(model, context)
    text = _one_text(decoder, tokens, prompt)
    calibration = options.pop("calibration", None)
    others = None
    if calibration is not None:
        others = [part for each in decoder.texts(calibration, "calibration") for part in each.split(context)]
        if not any(len(each) >= max(prompt, 1) for each in others):
            raise InputError(f"calibration has no sequence of at least {max(prompt, 1)} tokens. Pass longer ones.")
    decoder.centre_the_head(max(others or [text], key=len))
    tasks = [_task(stages, decoder, text, others, "decode", prompt, 1, options)]
    if prompt:
        tasks.insert(0, _task(stages, decoder, text, others, "prefill", 0, prompt, options))
    return dataclasses.replace(tasks[-1], methods=tuple(tasks))


def _one_text(decoder: Decoder, tokens: Any, prompt: int) -> torch.Tensor:
    texts = list(decoder.texts(tokens, "tokens"))
    if len(texts) != 1:
        raise InputError(f"tokens holds {len(texts)} sequences. Pass one, and the others as calibration.")
    if not prompt + 2 <= len(texts[0]) <= decoder.context:
        raise InputError(
            f"there are {len(texts[0])} tokens. With prompt={prompt} and context={decoder.context}, there must be at "
            f"least {prompt + 2} and at most {decoder.context}. Pass that many, or change prompt or context."
        )
    return texts[0]


def _task(
    stages: Stages,
    decoder: Decoder,
    text: torch.Tensor,
    others: Sequence[torch.Tensor] | None,
    method: str,
    start: int,
    size: int,
    options: Mapping[str, Any],
) -> Task:
    """The task of feeding the text from `start` on, `size` tokens in a call. `others` calibrate."""
    *_, (first, _) = decoder.in_float(text, [start, size] if start else [size])
    calibration = None
    if others is not None:
        with stages.progress("reading the calibration's tokens in float"):
            runs = (decoder.in_float(each, [size] * (len(each) // size)) for each in others)
            calibration = DiskBackedCalls(call for run in runs for call, _ in run)
    steps = (len(text) - start) // size
    checks = list(as_checks(options.get("check")))
    for number, check in enumerate(checks):
        if isinstance(check, Perplexity):
            *_, (_, outputs) = decoder.in_float(text, [len(text) - 1])
            labels = text[start + 1 : start + steps * size + 1]
            checks[number] = check.of(labels, outputs[0][0, start : start + len(labels)])
    feedback = functools.partial(decoder.next_call, text=text, size=size)
    given = {"workarounds": True, **options, "check": checks, "calibration": calibration}
    task = stages.task(decoder.module, decoder.keywords(first), feedback=feedback, steps=steps, method=method, **given)
    seen = max((_common_start(text, each) for each in others or ()), default=0)
    forcing = Forcing(decoder.cache_inputs, max(0, seen - start) // size, decoder.describe(size))
    assert task.decoding
    return dataclasses.replace(task, decoding=dataclasses.replace(task.decoding, forcing=forcing))


def _common_start(one: torch.Tensor, other: torch.Tensor) -> int:
    """How many tokens two texts share from their start on."""
    size = min(len(one), len(other))
    return int((one[:size] == other[:size]).cumprod(0).sum())
