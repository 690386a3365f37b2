"""What ONNX Runtime does not tell about a graph, read from its file."""

import mmap
from pathlib import Path

from tensorgate.util.protobuf.wire import find, integers

# Field numbers in onnx.proto.
_GRAPH, _NODE, _INPUT, _OUTPUT, _NAME = 7, 1, 11, 12, 1
_NODE_OUTPUT, _OPERATOR, _ATTRIBUTE = 2, 4, 5
_INTS, _STRINGS = 8, 9
_PRODUCER = 2
_TENSOR_SHAPE = (2, 1, 2)


class Graph:
    """An ONNX file, read without loading its weights."""

    def __init__(self, file: Path) -> None:
        with file.open("rb") as stream:
            self._model = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))

    def producer(self) -> str:
        return "".join(_texts(self._model, _PRODUCER))

    def names_with_a_rank(self) -> set[str]:
        """ONNX Runtime reports both a scalar and an unknown rank as []."""
        return {
            name
            for role in (_INPUT, _OUTPUT)
            for value in find(self._model, _GRAPH, role)
            for _ in find(value, *_TENSOR_SHAPE)
            for name in _texts(value, _NAME)
        }

    def zipped_classes(self, output: str) -> list[int | str]:
        """The keys, in order, of the ZipMap that makes this output; none if something else does."""
        for node in find(self._model, _GRAPH, _NODE):
            if output in _texts(node, _NODE_OUTPUT) and _texts(node, _OPERATOR) == ["ZipMap"]:
                return [
                    key
                    for attribute in find(node, _ATTRIBUTE)
                    for key in list[int | str](
                        (*integers(attribute, _INTS), *_texts(attribute, _STRINGS))
                    )
                ]
        return []


def _texts(message: memoryview, field: int) -> list[str]:
    return [str(text, "utf-8") for text in find(message, field)]
