import numpy as np
from functions import MODELS

from tensorgate import Model, TensorSpec


class Adapter(Model):
    def load(self) -> None:
        datatype, self.function, rank = MODELS[self.path.parent.name]
        self.inputs = [TensorSpec("x", datatype, [-1] * rank)]
        self.outputs = [TensorSpec("y", datatype, [-1, -1])]

    def predict(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"y": self.function(inputs["x"])}
