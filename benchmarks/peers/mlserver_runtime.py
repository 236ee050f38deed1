"""The model as an MLServer runtime."""

from typing import Any

from mlserver import MLModel, codecs, types
from reference import Model


class Runtime(MLModel):  # type: ignore[misc]
    async def load(self) -> bool:
        self._model = Model(self.name)
        return True

    async def predict(self, request: Any) -> Any:
        output = self._model(codecs.NumpyCodec.decode_input(request.inputs[0]))
        return types.InferenceResponse(
            model_name=self.name, outputs=[codecs.NumpyCodec.encode_output("output", output)]
        )
