import numpy as np

from tensorgate import Model, TensorSpec


class HalfPlusTwo(Model):
    inputs = [TensorSpec("x", "FP32", [-1])]
    outputs = [TensorSpec("y", "FP32", [-1])]

    def predict(self, inputs: dict[str, np.ndarray]) -> dict[str, object]:
        return {"y": inputs["x"] / 2 + 2}
