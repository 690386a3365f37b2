"""Translates XGBoost's old binary format, which XGBoost 3.1 no longer reads, into its JSON.

It is FIL's default format. The file is a header, two names, and then each tree's nodes and their
statistics, all as little-endian C structs.
"""

from typing import Any

import numpy as np

_LEARNER = np.dtype(
    [
        ("base_score", "<f4"),
        ("features", "<u4"),
        ("classes", "<i4"),
        ("flags", "V8"),
        ("major_version", "<u4"),
        ("minor_version", "<u4"),
        ("targets", "<u4"),
        ("rest", "V104"),
    ]
)
_FOREST = np.dtype([("trees", "<u4"), ("rest", "V156")])
_TREE = np.dtype([("roots", "<i4"), ("nodes", "<u4"), ("deleted", "<i4"), ("rest", "V136")])
_NODE = np.dtype(
    [("parent", "<u4"), ("left", "<i4"), ("right", "<i4"), ("split", "<u4"), ("value", "<f4")]
)
_STATISTICS = np.dtype([("gain", "<f4"), ("cover", "<f4"), ("weight", "<f4"), ("rest", "V4")])
_TOP_BIT = 1 << 31  # A flag in `parent` and in `split`.
_NO_MODEL = "it is cut short, or is not an XGBoost model"


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._left = memoryview(data)

    def take(self, dtype: Any, count: int = 1) -> Any:
        size = np.dtype(dtype).itemsize * int(count)
        if size > len(self._left):
            raise ValueError(_NO_MODEL)
        taken, self._left = self._left[:size], self._left[size:]
        return np.frombuffer(taken, dtype)

    def name(self) -> str:
        return bytes(self.take("u1", self.take("<u8")[0])).decode(errors="replace")


def read_binary_model(data: bytes) -> tuple[dict[str, Any], str]:
    """The model, and the objective to set on it, so that XGBoost fills in that one's options."""
    reader = _Reader(data.removeprefix(b"binf"))
    (learner,) = reader.take(_LEARNER)
    objective, booster = reader.name(), reader.name()
    # Before 1.0, `base_score` meant something else for each objective.
    if booster != "gbtree" or learner["major_version"] < 1:
        raise ValueError("of the old binary format, only gbtree from XGBoost 1.0 on is supported")
    count, features = int(reader.take(_FOREST)[0]["trees"]), int(learner["features"])
    trees = [_tree(reader, number, features) for number in range(count)]
    classes = reader.take("<u4", count)
    if (classes >= max(1, learner["classes"], learner["targets"])).any():
        raise ValueError(_NO_MODEL)
    forest = {
        "gbtree_model_param": {"num_trees": str(count), "num_parallel_tree": "1"},
        "trees": trees,
        "tree_info": classes.tolist(),
    }
    sizes = {
        "base_score": str(learner["base_score"]),
        "num_class": str(learner["classes"]),
        "num_feature": str(features),
        "num_target": str(max(1, learner["targets"])),
    }
    document = {
        "attributes": {},
        "gradient_booster": {"name": "gbtree", "model": forest},
        "learner_model_param": sizes,
        "objective": {"name": "reg:squarederror", "reg_loss_param": {"scale_pos_weight": "1"}},
    }
    return {"learner": document, "version": [1, 7, 0]}, objective


def _tree(reader: _Reader, number: int, features: int) -> dict[str, Any]:
    (header,) = reader.take(_TREE)
    nodes, statistics = (reader.take(x, header["nodes"]) for x in (_NODE, _STATISTICS))
    _check_links(nodes, features)
    return {
        "id": number,
        "tree_param": {
            "num_nodes": str(len(nodes)),
            "num_deleted": str(header["deleted"]),
            "num_feature": str(features),
            "size_leaf_vector": "1",
        },
        "parents": (nodes["parent"] % _TOP_BIT).tolist(),
        "left_children": nodes["left"].tolist(),
        "right_children": nodes["right"].tolist(),
        "split_indices": (nodes["split"] % _TOP_BIT).tolist(),
        "default_left": (nodes["split"] // _TOP_BIT).tolist(),
        "split_conditions": nodes["value"].tolist(),
        "loss_changes": statistics["gain"].tolist(),
        "sum_hessian": statistics["cover"].tolist(),
        "base_weights": statistics["weight"].tolist(),
    }


def _check_links(nodes: Any, features: int) -> None:
    """XGBoost follows these numbers without checking them."""
    splits = nodes[nodes["left"] != -1]
    children = np.concatenate([splits["left"], splits["right"]])
    if (
        not len(nodes)
        or len(np.unique(children)) < len(children)
        or ((children < 1) | (children >= len(nodes))).any()
        or (nodes["parent"][1:] % _TOP_BIT >= len(nodes)).any()
        or (splits["split"] % _TOP_BIT >= features).any()
    ):
        raise ValueError(_NO_MODEL)
