"""OpenAI's routes, on the wire."""

import base64
import json
import subprocess
import sys

import jsonschema
import numpy as np
import pytest

from tensorgate.api.models import ModelsApi
from tensorgate.cli.compare.answers import read_answer
from tensorgate.cli.compare.client import Reply
from tensorgate.config.settings import Settings
from tensorgate.engine.engine import Engine
from tests.gates import metric
from tests.http.text_models import write_text_models
from tests.support import Server, eventually

EMBED, RERANK, CHAT, COMPLETE = "embeddings", "rerank", "chat/completions", "completions"


def said(content):
    return {"messages": [{"role": "user", "content": content}]}


GOOD = {
    EMBED: {"input": "a"},
    RERANK: {"query": "a", "documents": ["a"]},
    CHAT: said("a"),
    COMPLETE: {"model": "talker", "prompt": "a"},
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("openai")
    with Server(folder, write_text_models(folder / "models"), "--hide-model-errors") as server:
        yield (server,)


def post(server, route, prefix="/v1", **body):
    return server.http.post(f"{prefix}/{route}", content=json.dumps(GOOD[route] | body))


def events(reply):
    assert reply.headers["content-type"].startswith("text/event-stream")
    data = [x.removeprefix("data: ") for x in reply.text.removesuffix("\n\n").split("\n\n")]
    return [x if x == "[DONE]" else json.loads(x) for x in data]


@pytest.mark.parametrize("prefix", ["/v1", "/openai/v1"])
def test_embeddings(server, prefix):
    assert post(server, EMBED, prefix, input=["a cat", "é"], user="me").json() == {
        "object": "list",
        "data": [
            {"object": "embedding", "index": 0, "embedding": [5, 4, 0.5]},
            {"object": "embedding", "index": 1, "embedding": [2, 4, 0.5]},
        ],
        "model": "embedder",
        "usage": {"prompt_tokens": 3, "total_tokens": 3},
    }
    assert metric(server, "requests_total", model="embedder", protocol="openai", status=200)


def test_fewer_dimensions_are_normalised_again(server):
    reply = post(server, EMBED, input="cat", dimensions=2, encoding_format="base64")
    row = np.frombuffer(base64.b64decode(reply.json()["data"][0]["embedding"]), "<f4")
    assert row.tolist() == pytest.approx([0.6, 0.8])


def test_large_bodies(server):
    assert post(server, EMBED, input="a" * 10**7).json()["data"][0]["embedding"][0] == 10**7
    assert len(post(server, EMBED, input=["a" * 1000] * 2048).json()["data"]) == 2048


@pytest.mark.parametrize("text", ["nan", "drop"])
def test_a_broken_embedding_is_the_models_failure(server, text):
    assert post(server, EMBED, input=["a", text]).status_code == 500


def test_reranking(server):
    body = {"documents": ["b", {"text": "a a"}, "a", "ab"], "top_n": 3}
    assert post(server, RERANK, **body).json()["results"] == [
        {"index": 1, "relevance_score": 0.5, "document": {"text": "a a"}},
        {"index": 2, "relevance_score": 0.25, "document": {"text": "a"}},
        {"index": 3, "relevance_score": 0.25, "document": {"text": "ab"}},
    ]
    results = post(server, RERANK, return_documents=False).json()["results"]
    assert results == [{"index": 0, "relevance_score": 0.25}]


def test_a_whole_chat_reply(server):
    reply = post(server, CHAT, **said("a b c"), max_completion_tokens=2).json()
    message = {"role": "assistant", "content": "A B ", "refusal": None}
    assert reply["object"] == "chat.completion"
    assert reply["choices"] == [
        {"index": 0, "message": message, "logprobs": None, "finish_reason": "length"}
    ]
    assert reply["usage"] == {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}


def test_a_streamed_chat_reply(server):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, usage, done = events(post(server, CHAT, **said("a b"), **options))
    choices = [x["choices"][0] for x in chunks]
    assert choices[0]["delta"] == {"role": "assistant", "content": "A "}
    assert choices[1]["delta"] == {"content": "B "}
    assert [x["finish_reason"] for x in choices] == [None, None, None, "stop"]
    assert {(x["id"], x["object"], x["usage"]) for x in chunks} == {
        (usage["id"], "chat.completion.chunk", None)
    }
    assert (usage["choices"], usage["usage"]["total_tokens"], done) == ([], 4, "[DONE]")


@pytest.mark.parametrize(("model", "text"), [("once", "all at once"), ("talker", "é")])
def test_completions(server, model, text):
    body = {"model": model, "prompt": ["halves"]}
    assert post(server, COMPLETE, **body).json()["choices"][0]["text"] == text
    *chunks, done = events(post(server, COMPLETE, **body, stream=True))
    assert "".join(x["choices"][0]["text"] for x in chunks) == text
    assert (chunks[-1]["choices"][0]["finish_reason"], done) == ("stop", "[DONE]")


def test_what_the_model_is_given(server):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": "", "refusal": None, "annotations": []},
        {"role": "user", "content": "echo"},
    ]
    given = {"max_tokens": 3, "temperature": 0, "top_p": 0.5, "seed": 0}
    harmless = {"n": 1, "tools": [], "logprobs": False, "presence_penalty": 0.0, "audio": None}
    reply = post(server, CHAT, messages=messages, stop="x", **given, **harmless).json()
    assert json.loads(reply["choices"][0]["message"]["content"]) == [
        ["system", "a\nb", "assistant", "", "user", "echo"],
        given | {"stop": ["x"]},
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_an_error_before_the_first_piece_keeps_its_status(server, stream):
    reply = post(server, CHAT, **said("refuse"), stream=stream)
    assert (reply.status_code, reply.json()["error"]["message"]) == (400, "told to refuse")


def test_an_error_ends_a_stream(server):
    first, last = events(post(server, CHAT, **said("a fail"), stream=True))
    assert first["choices"][0]["delta"]["content"] == "A "
    assert last["error"]["type"] == "server_error"
    assert "secret" not in last["error"]["message"]
    assert metric(server, "requests_total", model="talker", status=500) == 1


@pytest.mark.parametrize(
    ("route", "body", "param", "words"),
    [
        (EMBED, {"input": [1, 2]}, "input", "check_embedding_ctx_length=False"),
        (EMBED, {"input": [[1] * 500] * 500}, "input", "check_embedding_ctx_length=False"),
        (EMBED, {"input": ""}, "input", "empty"),
        (EMBED, {"input": []}, "input", "empty"),
        (EMBED, {"input": None}, "input", "required"),
        (EMBED, {"input": ["a", ""]}, "input[1]", "empty"),
        (EMBED, {"input": ["a", "b\ud800"]}, "input[1]", "lone surrogate at character 1"),
        (EMBED, {"input": ["a"] * 2049}, "input", "2048"),
        (EMBED, {"dimensions": 4}, "dimensions", "at most 3"),
        (EMBED, {"dimensions": True}, "dimensions", "an integer"),
        (EMBED, {"encoding_format": "int8"}, "encoding_format", "base64"),
        (EMBED, {"model": "numbers"}, "model", "takes 'text' (BYTES [-1]) and gives 'embedding'"),
        (EMBED, {"model": "\ud800"}, "model", "surrogate"),
        (EMBED, {"x\ud800": 1}, "x\\ud800", "not supported"),
        (RERANK, {"documents": [{"image": "a"}]}, "documents[0].text", "required"),
        (RERANK, {"rank_fields": ["title"]}, "rank_fields", 'or send ["text"]'),
        (CHAT, {"tools": [{"type": "function"}]}, "tools", "not supported"),
        (CHAT, {"n": 2}, "n", "or send 1"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format", "not supported"),
        (CHAT, {"temperature": float("nan")}, "temperature", "from 0 to 2"),
        (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, "max_completion_tokens", "differs"),
        (CHAT, {"stop": [1]}, "stop[0]", "a string"),
        (CHAT, {"messages": [{"role": "tool"}]}, "messages[0].role", "'tool'"),
        (CHAT, said([{"type": "image_url"}]), "messages[0].content[0].type", "'image_url'"),
        (COMPLETE, {"logprobs": 0}, "logprobs", "not supported"),
        (COMPLETE, {"prompt": ["a", "b"]}, "prompt", "2 texts"),
        (COMPLETE, {"model": None}, "model", "'once', 'talker'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_member(server, route, body, param, words):
    reply = post(server, route, **body)
    error = reply.json()["error"]
    assert (reply.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["param"] == param
    assert words in error["message"]


def test_what_is_not_there(server, demo):
    for reply in (
        post(server, EMBED, model="gone"),
        post(demo, EMBED),
        server.http.get("/openai/v1/models/numbers"),
        server.http.get("/openai/v1/models/owner/embedder"),
    ):
        assert (reply.status_code, reply.json()["error"]["code"]) == (404, "model_not_found")
    for path, status in [("/openai/v1/files", 404), ("/v1/embeddings", 405)]:
        reply = server.http.get(path)
        assert (reply.status_code, reply.json()["error"]["code"]) == (status, None)


def test_the_list_of_models(server, demo):
    listed = server.http.get("/openai/v1/models").json()
    assert [x["id"] for x in listed["data"]] == ["embedder", "once", "ranker", "talker"]
    assert server.http.get("/openai/v1/models/once").json() == listed["data"][1]
    names = ["embedder", "numbers", "once", "ranker", "talker"]
    assert server.http.get("/v1/models").json() == {"models": names} | listed
    assert list(demo.http.get("/v1/models").json()) == ["models"]


@pytest.mark.parametrize(("model_name", "served"), [(None, "mini"), ("own", "own")])
def test_the_hubs_full_name(model_name, served):
    models = ModelsApi(Engine(Settings(path="hf://owner/mini@v1", model_name=model_name)), None)
    assert models.served_name("owner/mini") == served
    assert models.served_name("other/mini") == "other/mini"


@pytest.mark.parametrize("route", GOOD)
def test_bodies_fit_the_openapi_document(server, route):
    document = server.http.get("/openapi.json").json()
    operation = document["paths"][f"/v1/{route}"]["post"]
    for value, part in [
        (GOOD[route], operation["requestBody"]),
        (post(server, route).json(), operation["responses"]["200"]),
        (post(server, route, n=2).json(), operation["responses"]["4XX"]),
    ]:
        schema = part["content"]["application/json"]["schema"]
        jsonschema.validate(value, schema | {"components": document["components"]})


def test_keys_recording_and_compare(server, serve, repository, tmp_path):
    file = tmp_path / "requests.jsonl"
    env = {"TENSORGATE_API_KEYS": "right"}
    keyed = serve(write_text_models(repository), "--record-requests", file, env=env)
    for reply in (post(keyed, EMBED), keyed.http.get("/openai/v1/models")):
        assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_api_key")
    keyed.http.headers["authorization"] = "Bearer right"
    replies = [post(keyed, x) for x in GOOD] + [post(keyed, CHAT, stream=True)]
    assert {x.status_code for x in replies} == {200}
    eventually(lambda: file.read_text().count("\n") == len(replies))
    command = [sys.executable, "-m", "tensorgate", "compare", server.url, server.url, file]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stdout + result.stderr


def test_compare_reads_what_was_said_and_not_how(server):
    def answer(route, **body):
        reply = post(server, route, **body)
        kind = reply.headers["content-type"]
        return read_answer(f"/v1/{route}", Reply(200, reply.content, content_type=kind))

    assert answer(EMBED, encoding_format="base64") == answer(EMBED) != answer(EMBED, input="bb")
    assert answer(CHAT) == answer(CHAT) != answer(CHAT, **said("b"))
    whole = {"text": "A B ", "finish_reason": "stop", "is_done": True}
    assert answer(CHAT, **said("a b"), stream=True) == whole
