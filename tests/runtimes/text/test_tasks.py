"""Each task against its own library, with every model in one server."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.runtimes.text.calls import arrays, ask, body, refusal
from tests.runtimes.text.folders import LENGTH
from tests.support import Server

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(400)]

LONG = "the dog sat on a cat in london. " * 60
TEXTS = ["the cat sat on the mat.", "Ada", LONG, "", "where did ada live in london, naïve 猫?"]


def close(expected, tolerance=2e-5):
    return pytest.approx(np.asarray(expected), abs=tolerance, rel=tolerance)


def sentences(repository, name):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(repository / name.removesuffix("-onnx")))


def pipeline(repository, task, name):
    import transformers

    return transformers.pipeline(task, str(repository / name.removesuffix("-onnx")))


@pytest.mark.parametrize("name", ["embed", "embed-onnx", "dense", "bare", "minilm"])
def test_embeddings(server, repository, name):
    library = sentences(repository, name)
    got = ask(server, name, ["embedding", "tokens"], text=TEXTS)
    assert got["embedding"] == close(library.encode(TEXTS, batch_size=1))
    assert list(got["tokens"]) == library.preprocess(TEXTS)["attention_mask"].sum(1).tolist()
    assert got["truncated"] == 1
    alone = ask(server, name, text=TEXTS[:1])
    assert alone.keys() == {"embedding"}
    assert alone["embedding"] == close(got["embedding"][:1])


def test_an_export_with_no_pooling_config_follows_its_readme_and_says_so(server, repository):
    expected = sentences(repository, "minilm").encode(TEXTS[:2])
    assert ask(server, "minilm-onnx", text=TEXTS[:2])["embedding"] == close(expected)
    server.wait_for_log("'minilm-onnx'.* mean pooling, as its README's example does")
    server.wait_for_log("'bare'.* mean pooling, which is a guess")


def test_an_export_still_takes_token_ids_by_default(server):
    metadata = server.http.get("/v2/models/minilm-onnx").json()
    names = ["input_ids", "attention_mask", "token_type_ids"]
    assert [tensor["name"] for tensor in metadata["inputs"]] == names
    assert server.http.get("/v2/models/minilm-onnx/config").json()["max_batch_size"] == 0
    inputs = dict(zip(names, ([[101, 102]], [[1, 1]], [[0, 0]]), strict=True))
    assert np.shape(server.predict("minilm-onnx", inputs=inputs).json()["outputs"]) == (1, 2, 384)


def test_an_export_that_lacks_a_module_takes_no_text(server):
    assert "a Dense module" in refusal(server, "dense-onnx", text=["a"])


def test_openais_routes_say_why_an_export_takes_no_text(repository, tmp_path):
    with Server(tmp_path, repository / "dense-onnx" / "onnx" / "model.onnx") as alone:
        (name,) = alone.http.get("/v1/models").json()["models"]
        for model in (None, name):
            reply = alone.http.post("/v1/embeddings", json={"input": "a", "model": model})
            assert reply.status_code == 400
            assert "a Dense module" in reply.json()["error"]["message"]


@pytest.mark.parametrize("name", ["embed", "embed-onnx"])
def test_prompts(server, repository, name):
    expected = sentences(repository, name).encode(TEXTS, prompt_name="query")
    got = ask(server, name, (), {"prompt_name": "query"}, text=TEXTS)
    assert got["embedding"] == close(expected)
    assert "'query'" in refusal(server, name, (), {"prompt_name": "qery"}, text=["a"])
    empty = {"model": name, "input": "a", "prompt_name": ""}
    assert "'query'" in server.http.post("/v1/embeddings", json=empty).json()["error"]["message"]
    assert "unknown parameter 'prompt'" in refusal(server, name, (), {"prompt": "x"}, text=["a"])


@pytest.mark.parametrize(
    ("name", "parameter"),
    [("embed", "prompt_name"), ("embed-onnx", "prompt_name"), ("gpt", "stop")],
)
def test_predict_refuses_a_parameter_that_it_would_drop(server, name, parameter):
    given = {"signature_name": "text", "instances": ["a"]}
    assert server.predict(name, **given).status_code == 200
    reply = server.predict(name, **given, **{parameter: "query"})
    assert reply.status_code == 400
    assert f"the body has '{parameter}'" in reply.json()["error"]


@pytest.mark.parametrize("name", ["strict", "strict-onnx"])
def test_the_text_table_overrides_the_folder(server, repository, name):
    states = sentences(repository, "embed").encode(TEXTS[0], output_value="token_embeddings")
    assert ask(server, name, text=TEXTS[:1])["embedding"][0] == close(states.numpy().max(axis=0))
    assert "truncated" not in ask(server, name, text=["a " * 14])
    error = refusal(server, name, text=["a"] * 99 + ["a " * 15] + ["the " * 9] * 99)
    assert "input 'text' at [99]: expected at most 16 tokens, got 17" in error


@pytest.mark.parametrize("name", ["rerank", "rerank-onnx", "ms-marco"])
def test_reranking(server, repository, name):
    from sentence_transformers import CrossEncoder

    library = CrossEncoder(str(repository / name.removesuffix("-onnx")))
    documents = [*filter(None, TEXTS), LONG * 9]
    expected = library.predict([("where is the cat?", text) for text in documents], batch_size=1)
    for queries in (["where is the cat?"], ["where is the cat?"] * len(documents)):
        assert ask(server, name, query=queries, document=documents)["score"] == close(expected)
    assert "expected 3 rows" in refusal(server, name, query=["a"] * 2, document=["a"] * 3)


@pytest.mark.parametrize("name", ["mood", "mood-onnx", "tags"])
def test_text_classification(server, repository, name):
    library = pipeline(repository, "text-classification", name)
    got = ask(server, name, ["label", "score", "scores"], text=TEXTS)
    for index, classes in enumerate(library(TEXTS, truncation=True, top_k=None)):
        assert got["label"][index] == classes[0]["label"]
        assert got["score"][index] == close(classes[0]["score"])
        assert sorted(got["scores"][index], reverse=True) == close([x["score"] for x in classes])
    pair = library({"text": "a cat", "text_pair": "a dog"})
    assert ask(server, name, text=["a cat"], text_pair=["a dog"])["score"] == close([pair["score"]])


@pytest.mark.parametrize("strategy", ["simple", "none", "average"])
def test_token_classification(server, repository, strategy):
    library = pipeline(repository, "token-classification", "ner")
    got = ask(server, "ner", (), {"aggregation_strategy": strategy}, text=TEXTS)
    assert got["truncated"] == 1
    for text, entities in zip(TEXTS, got["entities"], strict=True):
        expected = library(text, aggregation_strategy=strategy)
        assert json.loads(entities) == [x | {"score": close(x["score"])} for x in expected]


@pytest.mark.parametrize("options", [{}, {"multi_label": True, "hypothesis_template": "a {}"}])
def test_zero_shot(server, repository, options):
    library = pipeline(repository, "zero-shot-classification", "nli")
    labels, texts = ["sport", "the london news", "cat"], list(filter(None, TEXTS))
    got = ask(server, "nli", ["label", "scores"], options, text=texts, labels=[labels])
    for index, text in enumerate(texts):
        expected = library(text, candidate_labels=labels, **options)
        by_label = dict(zip(expected["labels"], expected["scores"], strict=True))
        assert got["label"][index] == expected["labels"][0]
        assert got["scores"][index] == close([by_label[label] for label in labels])


def test_zero_shot_refuses_what_it_cannot_fill_in(server):
    for template in ("none", "{0.__class__}", "{:>999999999}", "{} {}", 3):
        options = {"hypothesis_template": template}
        assert "one {}" in refusal(server, "nli", (), options, text=["a"], labels=[["a"]])
    assert "leaves room" in refusal(server, "nli", text=["a"], labels=[[LONG]])
    assert "got none" in refusal(server, "nli", text=["a"], labels=[[]])


def test_question_answering_gives_the_likeliest_span(server, repository):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(repository / "qa")
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(repository / "qa")
    contexts = ["ada lived in london", "the cat sat on the mat in the news", LONG]
    got = ask(server, "qa", question=["where?"], context=contexts)
    assert got["truncated"] == 1
    for index, context in enumerate(contexts):
        tokens = tokenizer("where?", context, truncation="only_second", return_tensors="pt")
        own = [i for i, part in enumerate(tokens.sequence_ids()) if part == 1]
        starts, ends = (x[0, [0, *own]].softmax(0)[1:].tolist() for x in model(**tokens)[:2])
        spans = [(i, j) for i in range(len(own)) for j in range(i, min(i + 15, len(own)))]
        score, i, j = max((starts[i] * ends[j], i, j) for i, j in spans)
        start, end = tokens.token_to_chars(own[i]).start, tokens.token_to_chars(own[j]).end
        assert (got["start"][index], got["end"][index]) == (start, end)
        assert (got["answer"][index], got["score"][index]) == (context[start:end], close(score))
    assert "input 'context'" in refusal(server, "qa", question=["a"], context=[" "])
    assert "input 'question'" in refusal(server, "qa", question=[LONG], context=["a"])


def test_image_classification(server, repository):
    from PIL import Image

    def png(image):
        image.save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    random = np.random.default_rng(0)
    shapes = [(20, 30, 3), (9, 9), (16, 16, 4)]
    images = [Image.fromarray(random.integers(256, size=x, dtype=np.uint8)) for x in shapes]
    expected = [x[0] for x in pipeline(repository, "image-classification", "vit")(images)]
    instances = [{"b64": base64.b64encode(png(image)).decode()} for image in images]
    rows = server.predict("vit", instances=instances).json()["predictions"]
    assert rows == [x | {"score": close(x["score"])} for x in expected]
    whole_body = arrays(server.http.post("/v2/models/vit/infer", content=png(images[0])))
    assert whole_body["score"] == close([expected[0]["score"]])
    assert "got a URL" in refusal(server, "vit", image=["http://localhost/cat.png"])
    for data in (png(images[0])[:200], png(Image.new("L", (1, 5000)))):
        assert "at [0]" in refusal(server, "vit", image=[base64.b64encode(data).decode()])


@pytest.mark.parametrize("name", ["embed", "embed-onnx"])
def test_bad_and_huge_texts(server, name):
    assert "got none" in refusal(server, name, text=[])
    reply = server.predict(name, signature_name="text", instances=["a", {"b64": "Yf8="}])
    assert "input 'text' at [1]: expected UTF-8" in reply.json()["error"]
    got = ask(server, name, ["embedding", "tokens"], text=[LONG * 5000, LONG, " " * 10**7])
    assert (got["truncated"], list(got["tokens"])) == (3, [LENGTH, LENGTH, 2])
    assert got["embedding"][0] == close(got["embedding"][1])


@pytest.mark.parametrize("name", ["embed", "embed-onnx"])
def test_callers_share_a_call_and_each_gets_its_own_answer(server, repository, name):
    full = f"full-{name}"
    bodies = [
        body(name, text=[LONG, "a cat", LONG]),
        body(name, (), {"prompt_name": "query"}, text=TEXTS[:2]),
        body(name, (), {"prompt_name": "other"}, text=["a"]),
    ]
    with ThreadPoolExecutor(3) as pool:
        cut, prompted, bad = pool.map(lambda x: server.infer(full, **x), bodies)
    library = sentences(repository, name)
    assert arrays(cut) == {
        "embedding": close(library.encode([LONG, "a cat", LONG])),
        "truncated": 2,
    }
    assert arrays(prompted) == {"embedding": close(library.encode(TEXTS[:2], prompt_name="query"))}
    assert bad.status_code == 400
    (stats,) = server.http.get(f"/v2/models/{full}/stats").json()["model_stats"]
    assert stats["execution_count"] == 1


def test_a_large_request_keeps_its_order(server, repository):
    random = np.random.default_rng(0)
    texts = [LONG[start : start + size] for start, size in random.integers(400, size=(300, 2))]
    library = sentences(repository, "embed")
    got = ask(server, "embed", text=texts)
    assert got["embedding"] == close(library.encode(texts))
    lengths = map(len, library.tokenizer(texts)["input_ids"])
    assert got["truncated"] == sum(length > LENGTH for length in lengths)


def test_the_consoles_examples_are_answered(server, repository):
    for name in ("embed", "rerank", "mood", "nli", "ner", "qa", "vit", "gpt", "chat"):
        examples = server.http.get(f"/ui/api/model?name={name}").json()["examples"]
        for example in examples.values():
            reply = server.http.post(example["path"], content=example["body"])
            assert reply.status_code == 200, reply.text
            assert '"error"' not in reply.text
