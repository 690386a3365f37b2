import numpy as np

from tensorgate import InvalidInput, Model, TensorSpec


class Shout(Model):
    inputs = [TensorSpec("text", "BYTES", [-1])]
    outputs = [TensorSpec("shouted", "BYTES", [-1])]

    def predict(self, inputs: dict[str, np.ndarray]) -> dict[str, object]:
        try:
            return {"shouted": [item.decode().upper() for item in inputs["text"]]}
        except UnicodeDecodeError as error:
            raise InvalidInput(f"input 'text' must be UTF-8: {error}") from None
