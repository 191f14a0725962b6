"""ExecuTorch's documented QNN flow, with nothing of the plugin's but finding the libraries."""

from collections.abc import Iterable
from typing import Any

from pytest_qnn.toolchain.loading import load_toolchain


def lower_and_run(
    module: Any, inputs: tuple[Any, ...], soc: str, precision: str, calibration: Iterable[Any] | None = None
) -> list[Any]:
    load_toolchain(False)
    import torch
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
    from executorch.backends.qualcomm.utils import utils
    from executorch.runtime import Runtime
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    with torch.no_grad():
        module(*inputs)  # any test needs its reference
    if precision != "fp16":
        quantizer = QnnQuantizer(soc_model=QcomChipset[soc])
        quantizer.set_default_quant_config(
            QuantDtype[f"use_{precision}"], is_conv_per_channel=True, is_linear_per_channel=True
        )
        prepared = prepare_pt2e(torch.export.export(module, inputs, strict=True).module(), quantizer)
        with torch.no_grad():
            for batch in calibration or [inputs]:
                prepared(*batch)
        module = convert_pt2e(prepared)
    htp = utils.generate_htp_compiler_spec(use_fp16=precision == "fp16")
    specs = utils.generate_qnn_executorch_compiler_spec(QcomChipset[soc], htp)
    pte = utils.to_edge_transform_and_lower_to_qnn(module, inputs, specs).to_executorch().buffer
    return [output.clone() for output in Runtime.get().load_program(pte).load_method("forward").execute(inputs)]
