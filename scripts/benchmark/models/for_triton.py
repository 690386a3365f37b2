from typing import Any

from functions import MODELS

import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self.function = MODELS[arguments["model_name"]].function

    def execute(self, requests: list[Any]) -> list[Any]:
        tensors = (triton.get_input_tensor_by_name(request, "x").as_numpy() for request in requests)
        return [triton.InferenceResponse([triton.Tensor("y", self.function(x))]) for x in tensors]
