"""A torch model as the ONNX graphs that people deploy."""

from pathlib import Path

import torch
from onnxruntime import quantization
from torch import Tensor, nn

FORMS = ("unfolded", "folded", "int8")
_CALIBRATION_INPUTS = 32


class _Calibration:
    def __init__(self, inputs: Tensor) -> None:
        self._feeds = ({"x": batch.numpy()} for batch in inputs[:_CALIBRATION_INPUTS].split(8))

    def get_next(self) -> object:
        return next(self._feeds, None)


def export(model: nn.Module, form: str, inputs: Tensor, folder: Path) -> Path:
    """Write the model in one of `FORMS`, with the input `x`. The inputs also calibrate the int8 graph."""
    path = folder / f"{form}.onnx"
    torch.onnx.export(
        model.eval(),
        (inputs[:2],),
        path,
        input_names=["x"],
        dynamic_axes={"x": {0: "rows"}},
        do_constant_folding=form != "unfolded",
        dynamo=False,
    )
    if form == "int8":
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(path, path, _Calibration(inputs), activation_type=unsigned, per_channel=True)
    return path
