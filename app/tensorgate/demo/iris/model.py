"""Multinomial logistic regression on Fisher's iris data; scripts/fit_iris.py fits the weights."""

import json

import numpy as np

from tensorgate import Model, TensorSpec


class Iris(Model):
    # Sepal length, sepal width, petal length and petal width, in centimetres.
    inputs = [TensorSpec("measurements", "FP32", [-1, 4])]
    outputs = [TensorSpec("species", "BYTES", [-1]), TensorSpec("probabilities", "FP32", [-1, 3])]

    def load(self) -> None:
        fitted = json.loads((self.path / "weights.json").read_text("utf-8"))
        self.species = np.array(fitted["species"], dtype=object)
        self.weights = np.array(fitted["weights"])
        self.intercepts = np.array(fitted["intercepts"])

    def predict(self, inputs: dict[str, np.ndarray]) -> dict[str, object]:
        scores = inputs["measurements"] @ self.weights.T + self.intercepts
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        return {
            "species": self.species[scores.argmax(axis=1)],
            "probabilities": odds / odds.sum(axis=1, keepdims=True),
        }
