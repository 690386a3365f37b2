"""Texts in, MiniLM's three token tensors out."""

import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        parameters = json.loads(args["model_config"])["parameters"]
        tokenizer = Tokenizer.from_file(str(Path(__file__).with_name("tokenizer.json")))
        # The file pads every text to 128 tokens; the request's longest is enough.
        tokenizer.enable_padding()
        tokenizer.enable_truncation(int(parameters["max_tokens"]["string_value"]))
        self.tokenizer = tokenizer

    def execute(
        self, requests: list[pb_utils.InferenceRequest]
    ) -> list[pb_utils.InferenceResponse]:
        return [self.tokenize(request) for request in requests]

    def tokenize(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        rows = pb_utils.get_input_tensor_by_name(request, "text").as_numpy()
        try:
            texts = [item.decode() for item in rows.ravel()]
        except UnicodeDecodeError as error:
            message = f"input 'text' must be UTF-8: {error}"
            refusal = pb_utils.TritonError(message, pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=refusal)
        encodings = self.tokenizer.encode_batch(texts)
        ids = np.array([encoding.ids for encoding in encodings], np.int64)
        mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
        return pb_utils.InferenceResponse(
            [
                pb_utils.Tensor("input_ids", ids),
                pb_utils.Tensor("attention_mask", mask),
                pb_utils.Tensor("token_type_ids", np.zeros_like(ids)),
            ]
        )
