"""A decoded v2 request, and the reply in the form that it asked for."""

from dataclasses import dataclass
from typing import Any

import orjson

from tensorgate.contract import Description, Request, Response
from tensorgate.protocols.base import Reply
from tensorgate.protocols.kserve.classification import top_classes
from tensorgate.tensors.binary import write_binary
from tensorgate.tensors.datatypes import BY_DTYPE
from tensorgate.tensors.json.writer import write_tensor


@dataclass(slots=True)
class InferCall:
    request: Request
    description: Description
    binary_outputs: tuple[str, ...]
    classes: dict[str, int] | None = None
    """How many of its best classes are wanted in place of each of these outputs."""

    def reply(self, response: Response) -> Reply:
        entries = []
        parts = []
        for name, array in response.outputs.items():
            if self.classes and name in self.classes:
                array = top_classes(name, array, self.classes[name], self.description)
            entry: dict[str, Any] = {
                "name": name,
                "datatype": BY_DTYPE[array.dtype].name,
                "shape": array.shape,
            }
            if name in self.binary_outputs:
                part = write_binary(array)
                entry["parameters"] = {"binary_data_size": len(part)}
                if part:
                    parts.append(part)
            else:
                entry["data"] = orjson.Fragment(write_tensor(array.ravel()))
            entries.append(entry)
        document: dict[str, Any] = {"id": self.request.id} if self.request.id else {}
        document["model_name"] = response.model
        document["model_version"] = str(response.version)
        if response.parameters:
            document["parameters"] = dict(response.parameters)
        document["outputs"] = entries
        return Reply(orjson.dumps(document), parts)
