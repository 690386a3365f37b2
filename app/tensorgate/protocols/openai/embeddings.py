"""`/v1/embeddings` and `/v1/rerank`: one row of numbers for each text."""

from base64 import b64encode
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import orjson

from tensorgate.contract import Response
from tensorgate.protocols.base import Reply
from tensorgate.protocols.openai.members import Members, items, refusal, text, texts_not_tokens
from tensorgate.protocols.openai.query import Query, total
from tensorgate.runtimes.text.signatures import EMBEDDING, RERANKING, TOKENS
from tensorgate.tensors.datatypes import Array, object_array
from tensorgate.util.text import quote


class Embeddings(Query):
    """A request for the embedding of each text."""

    task, extra_outputs = EMBEDDING, (TOKENS,)

    def _read(self, members: Members) -> None:
        self.request.inputs["text"] = object_array(
            texts_not_tokens(members.require("input"), "input")
        )
        self._dimensions: int | None = members.take("dimensions", int, 1)
        self._format: str = members.take("encoding_format", str) or "float"
        if self._format not in ("float", "base64"):
            raise refusal("encoding_format", f"must be float or base64, got {quote(self._format)}")
        if (prompt_name := members.take("prompt_name", str)) is not None:
            self.request.parameters["prompt_name"] = prompt_name

    def reply(self, response: Response) -> Reply:
        rows = np.ascontiguousarray(self._shortened(self._rows(response)), "<f4")
        tokens = total(response.outputs, TOKENS.name)
        # A row at a time, so that other threads get turns during a large reply.
        data = b",".join(
            b'{"object":"embedding","index":%d,"embedding":%b}' % (index, self._encoded(row))
            for index, row in enumerate(rows)
        )
        return Reply(
            b'{"object":"list","data":[%b],"model":%b,"usage":{"prompt_tokens":%d,'
            b'"total_tokens":%d}}' % (data, orjson.dumps(response.model), tokens, tokens)
        )

    def _shortened(self, rows: Array) -> Array:
        wanted, full = self._dimensions, rows.shape[1]
        if wanted is None or wanted == full:
            return rows
        if wanted > full:
            raise refusal("dimensions", f"must be at most {full} for this model, got {wanted}")
        rows = rows[:, :wanted].astype(np.float64)
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        return rows / np.where(lengths, lengths, 1)

    def _encoded(self, row: Array) -> bytes:
        if self._format == "base64":
            return b'"%b"' % b64encode(row.tobytes())
        return orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY)


class Reranking(Query):
    """A request to sort documents by how well they answer a query."""

    task, extra_outputs = RERANKING, (TOKENS,)
    harmless: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "rank_fields": (["text"],),
        "max_chunks_per_doc": (1,),
    }

    def _read(self, members: Members) -> None:
        query = text(members.require("query"), "query", may_be_empty=False)
        given = items(members.require("documents"), "documents")
        self._documents = [_document(x, f"documents[{index}]") for index, x in enumerate(given)]
        self.request.inputs["query"] = object_array([query] * len(given))
        self.request.inputs["document"] = object_array(self._documents)
        self._top_n: int | None = members.take("top_n", int, 1)
        self._returns_documents = members.take("return_documents", bool) is not False

    def reply(self, response: Response) -> Reply:
        scores, results = self._rows(response), []
        for index in np.argsort(-scores, kind="stable")[: self._top_n]:
            results.append({"index": index, "relevance_score": scores[index]})
            if self._returns_documents:
                results[-1]["document"] = {"text": self._documents[index].decode()}
        usage = {"total_tokens": total(response.outputs, TOKENS.name)}
        document = {"model": response.model, "results": results, "usage": usage}
        return Reply(orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY))


def _document(value: object, where: str) -> bytes:
    if not isinstance(value, dict):
        return text(value, where)
    members = Members(value, where)
    content = text(members.require("text"), f"{where}.text")
    members.close()
    return content
