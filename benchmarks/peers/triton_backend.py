"""The model for Triton's Python backend."""

import json
from typing import Any

import triton_python_backend_utils as backend
from reference import Model


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self._model = Model(arguments["model_name"])

    def execute(self, requests: list[Any]) -> list[Any]:
        """Triton may hand over several requests at once. Each is its own batch, or training would mix them."""
        outputs = (
            self._model(request.inputs()[0].as_numpy(), json.loads(request.parameters()).get("train", False))
            for request in requests
        )
        return [backend.InferenceResponse([backend.Tensor("output", output)]) for output in outputs]
