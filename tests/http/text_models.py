"""Small Python models with the signatures of the text tasks."""

from tests.support import write_model

EMBEDDER = """
class Embedder(Model):
    inputs = [TensorSpec("text", "BYTES", [-1])]
    outputs = [TensorSpec("embedding", "FP32", [-1, 3]), TensorSpec("tokens", "INT32", [-1])]

    def predict(self, inputs):
        texts = list(inputs["text"])
        rows = [[len(x), 4, float("nan") if x == b"nan" else 0.5] for x in texts if x != b"drop"]
        return {"embedding": rows, "tokens": [len(x.split()) for x in texts]}
"""
RANKER = """
class Ranker(Model):
    inputs = [TensorSpec("query", "BYTES", [-1]), TensorSpec("document", "BYTES", [-1])]
    outputs = [TensorSpec("score", "FP32", [-1])]

    def predict(self, inputs):
        return {"score": [y.count(x) / 4 for x, y in zip(inputs["query"], inputs["document"])]}
"""
TALKER = """
import json


class Talker(Model):
    inputs = [
        TensorSpec("messages", "BYTES", [-1, 2], optional=True),
        TensorSpec("prompt", "BYTES", [1], optional=True),
    ]
    outputs = [
        TensorSpec("text", "BYTES", [1]),
        TensorSpec("finish_reason", "BYTES", [1], optional=True),
        TensorSpec("prompt_tokens", "INT32", [1], optional=True),
        TensorSpec("completion_tokens", "INT32", [1], optional=True),
    ]

    async def predict(self, inputs, context):
        cells = [x.decode() for x in next(iter(inputs.values())).flat]
        if cells[-1] == "echo":
            yield {"text": [json.dumps([cells, context.parameters])]}
            return
        if cells[-1] == "halves":
            for byte in "é".encode():
                yield {"text": [bytes([byte])]}
            return
        words = cells[-1].split()
        said = words[: context.parameters.get("max_tokens")]
        for word in said:
            if word == "refuse":
                raise InvalidInput("told to refuse")
            if word == "fail":
                raise RuntimeError("a secret")
            yield {"text": [word.upper() + " "]}
        yield {
            "text": [""],
            "finish_reason": ["stop" if said == words else "length"],
            "prompt_tokens": [len(words)],
            "completion_tokens": [len(said)],
        }
"""
ONCE = """
class Once(Model):
    inputs = [TensorSpec("prompt", "BYTES", [1])]
    outputs = [TensorSpec("text", "BYTES", [1])]

    def predict(self, inputs):
        return {"text": ["all at once"]}
"""
NUMBERS = """
class Numbers(Model):
    inputs = outputs = [TensorSpec("x", "FP32", [-1])]

    def predict(self, inputs):
        return inputs
"""


def write_text_models(repository):
    sources = {"embedder": EMBEDDER, "ranker": RANKER, "talker": TALKER, "once": ONCE}
    for name, source in (sources | {"numbers": NUMBERS}).items():
        write_model(repository, name, source)
    return repository
