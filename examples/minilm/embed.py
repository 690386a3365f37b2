"""Text in, sentence embeddings out. The network itself is the model `minilm`, served beside it."""

import numpy as np
from tokenizers import Padding, Tokenizer, Truncation

from tensorgate import Context, InvalidInput, Model, TensorSpec

WIDTH = 384
MAX_TOKENS = 256


class Embed(Model):
    inputs = [TensorSpec("text", "BYTES", [-1])]
    outputs = [TensorSpec("embedding", "FP32", [-1, WIDTH])]

    def load(self) -> None:
        tokenizer = Tokenizer.from_file(str(self.path / "tokenizer.json"))
        # The file pads every text to 128 tokens; the batch's longest is enough.
        tokenizer.padding = Padding(length=None)
        tokenizer.truncation = Truncation(max_length=MAX_TOKENS)
        self.tokenizer = tokenizer.compile()

    def predict(self, inputs: dict[str, np.ndarray], context: Context) -> dict[str, np.ndarray]:
        try:
            texts = [item.decode() for item in inputs["text"]]
        except UnicodeDecodeError as error:
            raise InvalidInput(f"input 'text' must be UTF-8: {error}") from None
        if not texts:
            return {"embedding": np.empty((0, WIDTH), np.float32)}
        encodings = self.tokenizer.encode_batch(texts)
        mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
        tokens = {
            "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
            "attention_mask": mask,
            "token_type_ids": np.zeros_like(mask),
        }
        states = context.infer("minilm", tokens)["last_hidden_state"]
        # At unit length, the sum over the real tokens is the same as their mean.
        sums = (states * mask[:, :, np.newaxis]).sum(axis=1)
        return {"embedding": sums / np.linalg.norm(sums, axis=1, keepdims=True)}
