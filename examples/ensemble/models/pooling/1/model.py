"""A vector for each token in, one of unit length for each text out."""

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(
        self, requests: list[pb_utils.InferenceRequest]
    ) -> list[pb_utils.InferenceResponse]:
        return [self.pool(request) for request in requests]

    def pool(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        states = pb_utils.get_input_tensor_by_name(request, "states").as_numpy()
        mask = pb_utils.get_input_tensor_by_name(request, "mask").as_numpy()
        # At unit length, the sum over the real tokens is the same as their mean.
        sums = (states * mask[:, :, np.newaxis].astype(np.float32)).sum(axis=1)
        embedding = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return pb_utils.InferenceResponse([pb_utils.Tensor("embedding", embedding)])
