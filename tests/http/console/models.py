"""Models for the console's tests."""

from tests.support import write_model

MARKUP = "<img src=x onerror=alert(1)> it's 100% $HOME & #1?"

DOUBLE = """
class Double(Model):
    inputs = [TensorSpec("x", "INT64", [-1])]
    outputs = [TensorSpec("y", "INT64", [-1])]

    def predict(self, inputs):
        return {"y": inputs["x"] * 2}
"""

_EXACT = """
class Exact(Model):
    inputs = [TensorSpec("id", "UINT64", [-1]), TensorSpec("x", "FP64", [-1])]
    outputs = inputs

    def predict(self, inputs):
        return inputs
"""

_DIGEST = """
import hashlib

class Digest(Model):
    inputs = [TensorSpec("file", "BYTES", [-1]), TensorSpec("tag", "INT64", [-1])]
    outputs = [TensorSpec("digest", "BYTES", [-1])]

    def predict(self, inputs):
        tag = inputs["tag"][0]
        return {"digest": [f"{tag} {hashlib.md5(x).hexdigest()}" for x in inputs["file"]]}
"""

_COUNT = """
class Count(Model):
    inputs = [TensorSpec("n", "INT64", [])]
    outputs = [TensorSpec("numbers", "INT64", [-1])]

    def predict(self, inputs):
        return {"numbers": np.arange(inputs["n"])}
"""

_STREAM = """
import asyncio

class Stream(Model):
    inputs = [TensorSpec("word", "BYTES", [1])]
    outputs = [TensorSpec("letter", "BYTES", [1])]

    async def predict(self, inputs):
        for letter in inputs["word"][0].decode():
            while letter == "!":
                await asyncio.sleep(0.2)
                yield {"letter": [letter]}
            yield {"letter": [letter]}
"""

TICKER = """
import asyncio
import itertools

class Ticker(Model):
    inputs = [
        TensorSpec("count", "INT64", [1]),
        TensorSpec("width", "INT64", [1]),
        TensorSpec("folder", "BYTES", [1]),
    ]
    outputs = [TensorSpec("error", "BYTES", [1])]  # An output of this name is no failure.

    async def predict(self, inputs):
        numbers, order = itertools.count(1), "more"
        while order == "more":
            for number in itertools.islice(numbers, int(inputs["count"][0])):
                yield {"error": ["." * int(inputs["width"][0]) + f"<tick {number}>"]}
            while not (file := Path(inputs["folder"][0].decode(), "order")).exists():
                await asyncio.sleep(0.01)
            order = file.read_text()
            file.unlink()
        if order == "raise":
            raise RuntimeError('the "ticker" broke')
"""

_MARKUP = f"""
class Markup(Model):
    inputs = [TensorSpec({MARKUP!r}, "BYTES", [-1])]
    outputs = inputs

    def predict(self, inputs):
        if inputs[{MARKUP!r}][0] == b"fail":
            raise InvalidInput({MARKUP!r})
        return inputs
"""

_COLOUR = """
class Colour(Model):
    inputs = [TensorSpec("pixels", "UINT8", [-1, 224, 224, 3])]
    outputs = [TensorSpec("colour", "UINT8", [-1, 3])]

    def predict(self, inputs):
        return {"colour": inputs["pixels"][:, 0, 0]}
"""

_WIDE = """
class Wide(Model):
    inputs = [TensorSpec("x", "FP32", [-1, 12000])]
    outputs = [TensorSpec("sum", "FP32", [-1])]

    def predict(self, inputs):
        return {"sum": inputs["x"].sum(axis=1)}
"""

_HUGE = """
class Huge(Model):
    inputs = [TensorSpec("x", "FP32", [-1, 3, 4096, 4096])]
    outputs = inputs

    def predict(self, inputs):
        return inputs
"""


def write_models(repository):
    write_model(repository, "exact", _EXACT, config="[[warmup]]\ninputs = {id = [7], x = [0.5]}")
    write_model(repository, "digest", _DIGEST)
    write_model(repository, "count", _COUNT)
    write_model(repository, "stream", _STREAM)
    write_model(repository, "ticker", TICKER)
    write_model(repository, MARKUP, _MARKUP)
    write_model(repository, "colour", _COLOUR, config="[images.pixels]")
    write_model(repository, "wide", _WIDE)
    write_model(repository, "huge", _HUGE)
    write_model(repository, "broken", f"raise RuntimeError({MARKUP!r})")
    write_model(repository, "double", DOUBLE, config='versions = "all"\n[labels]\nstable = 1')
    write_model(repository, "double", DOUBLE.replace("* 2", "* 20"), version=2)
    return repository
