"""Fits the demo's iris classifier and writes its weights. Needs scikit-learn, for the data too."""

import json
from pathlib import Path

from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

WEIGHTS = Path(__file__).parents[1] / "app/tensorgate/demo/iris/weights.json"


def main() -> None:
    iris = load_iris()
    classifier = LogisticRegression(max_iter=1000)
    accuracy = cross_val_score(classifier, iris.data, iris.target, cv=5).mean()
    classifier.fit(iris.data, iris.target)
    fitted = {
        "species": iris.target_names.tolist(),
        "weights": classifier.coef_.round(6).tolist(),
        "intercepts": classifier.intercept_.round(6).tolist(),
    }
    WEIGHTS.write_text(json.dumps(fitted, indent=2) + "\n", "utf-8")
    print(f"five-fold accuracy: {accuracy:.3f}")


if __name__ == "__main__":
    main()
