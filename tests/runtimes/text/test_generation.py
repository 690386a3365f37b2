"""Generation, against transformers called directly."""

import functools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.runtimes.text.calls import ask, refusal

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(400)]

PROMPT = "the cat"
GREEDY = {"temperature": 0, "max_tokens": 40}


@pytest.fixture(scope="module")
def library(repository):
    import transformers

    def generate(name, prompt, **options):
        pipeline = transformers.pipeline("text-generation", str(repository / name))
        options |= {"return_full_text": False, "clean_up_tokenization_spaces": False}
        return pipeline(prompt, max_new_tokens=40, **options)[0]["generated_text"]

    return generate


def stream(server, model, **members):
    reply = server.http.post(f"/v2/models/{model}/generate_stream", json=members)
    return [json.loads(line[6:]) for line in reply.content.split(b"\n") if line]


def test_a_stream_and_a_whole_answer_are_the_librarys(server, library):
    expected = library("gpt", PROMPT, do_sample=False)
    *pieces, last = stream(server, "gpt", prompt=PROMPT, **GREEDY)
    assert len(pieces) > 5
    assert "".join(x["text"] for x in (*pieces, last)) == expected
    ending = {"finish_reason": "length", "prompt_tokens": 7, "completion_tokens": 40}
    assert last.items() >= ending.items()
    whole = ask(server, "gpt", (), GREEDY, prompt=[PROMPT])
    assert whole == {"text": [expected], **{name: [value] for name, value in ending.items()}}
    (row,) = server.predict("gpt", instances=[PROMPT]).json()["predictions"]
    assert row["text"].startswith(expected.rstrip("\ufffd"))


def test_grpc_gets_a_whole_answer(server, library):
    import tritonclient.grpc as triton

    tensor = triton.InferInput("prompt", [1], "BYTES")
    tensor.set_data_from_numpy(np.array([PROMPT.encode()], object))
    with triton.InferenceServerClient(server.grpc_address) as client:
        (text,) = client.infer("gpt", [tensor], parameters=GREEDY).as_numpy("text")
    assert text.decode() == library("gpt", PROMPT, do_sample=False)


def test_chat_uses_the_template(server, library):
    messages = [["system", "be brief"], ["user", "hello"]]
    chat = [{"role": role, "content": content} for role, content in messages]
    got = ask(server, "chat", (), GREEDY, messages=messages)
    assert got["text"] == [library("chat", chat, do_sample=False)]
    assert "no tools" in refusal(server, "chat", messages=[["tool", "x"]])
    assert "got both" in refusal(server, "chat", messages=messages, prompt=["a"])
    assert "unknown input 'messages'" in refusal(server, "gpt", messages=messages)


def test_an_encoder_and_decoder(server, repository):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(repository / "t5")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(repository / "t5")
    (ids,) = model.generate(tokenizer(PROMPT, return_tensors="pt").input_ids, max_new_tokens=40)
    text = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    assert text
    assert ask(server, "t5", (), GREEDY, prompt=[PROMPT])["text"] == [text]


def test_a_seed_holds_while_another_model_samples(server, library):
    import torch

    torch.manual_seed(7)
    expected = library("gpt", PROMPT, do_sample=True, temperature=1.5, top_p=0.9)
    options = {"temperature": 1.5, "top_p": 0.9, "max_tokens": 40, "seed": 7}
    with ThreadPoolExecutor(2) as pool:
        answers = pool.map(lambda x: ask(server, x, (), options, prompt=[PROMPT]), ["gpt", "chat"])
    assert [answer["text"] for answer in answers] == [[expected]] * 2


def test_no_part_of_a_stop_is_sent(server):
    options = {"temperature": 2, "seed": 1, "max_tokens": 99}
    (text,) = ask(server, "gpt", (), options, prompt=[PROMPT])["text"].tolist()
    stop = next(x for i in range(5, len(text)) if (x := text[i : i + 3]).isascii())
    responses = stream(server, "gpt", prompt=PROMPT, stop=["never", stop], **options)
    assert "".join(x["text"] for x in responses) == text[: text.index(stop)]
    assert responses[-1]["finish_reason"] == "stop"


def test_the_answer_ends_at_the_models_length(server):
    got = ask(server, "gpt", (), GREEDY, prompt=["a" * 510])
    assert (got["finish_reason"], got["completion_tokens"]) == (["length"], [2])
    for prompt in ("a" * 512, "a" * 10**7):
        assert "expected at most 511 tokens" in refusal(server, "gpt", prompt=[prompt])
    assert "expected text" in refusal(server, "gpt", prompt=[""])


@pytest.mark.parametrize(
    "parameter",
    [{"max_tokens": 0}, {"temperature": "1"}, {"top_p": 2}, {"stop": ""}, {"seed": 0.5}, {"n": 2}],
)
def test_a_bad_parameter_is_named(server, parameter):
    assert f"parameter {next(iter(parameter))!r}" in refusal(
        server, "gpt", (), parameter, prompt=["a"]
    )


def test_it_stops_when_its_caller_leaves(repository, monkeypatch):
    import transformers

    from tests.runtimes.in_process import serving

    forward, calls = transformers.GPT2LMHeadModel.forward, []
    has_left = threading.Event()

    def gated(self, *arguments, **named):
        calls.append(None)
        assert has_left.wait(40)
        return forward(self, *arguments, **named)

    monkeypatch.setattr(transformers.GPT2LMHeadModel, "forward", functools.wraps(forward)(gated))
    with serving(repository / "gpt") as client:
        path = "/v2/models/gpt/generate"
        assert client.post(path, json={"prompt": PROMPT, "timeout": 300_000}).status_code == 504
        has_left.set()
        assert client.post(path, json={"prompt": PROMPT, "max_tokens": 1}).status_code == 200
    assert len(calls) <= 2
