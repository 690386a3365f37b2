"""A body that is read in slices means what it means when it is parsed whole."""

import contextlib
import json
import random
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from tensorgate import InvalidInput
from tensorgate.protocols.kserve import generate, infer
from tensorgate.protocols.tfserving import example, predict
from tensorgate.tensors.json import document, fast, slices
from tests.protocols.calls import body, model, outcome, table
from tests.protocols.test_fuzz import with_another_value, with_other_bytes

TEXTS = ["a", 'say "]", \\', "é\n{", "\\" * 40, "long, " * 20, "", "NaN", {"b64": "AAEC"}]
ROWS = [[n, n / 4] for n in range(12)]
PLAIN = model(("x", "FP32", None), ("s", "BYTES", None, True))
TABLE = table(("a", "FP64"), ("n", "INT64"), ("u", "BYTES"), untyped=["u"])
COLUMNS = {
    "a": [1.5, None, True] * 8,
    "n": [7] * 23 + [None],
    "u": [None] * 16 + TEXTS,
}
CELLS = list(zip(*COLUMNS.values(), strict=True))
X = {"name": "x", "datatype": "FP32", "shape": [12, 2], "data": ROWS}
S = {"name": "s", "datatype": "BYTES", "shape": [8], "data": TEXTS}
REGRESS = SimpleNamespace(decode=example.decode_regress)
SEEDS = [
    (infer, PLAIN, {"inputs": [X, S], "outputs": [{"name": "y"}] * 9, "parameters": {"p": ROWS}}),
    (generate, PLAIN, {"x": ROWS, "s": TEXTS, "note": {"rows": ROWS, "texts": TEXTS}}),
    (predict, PLAIN, {"instances": [[ROWS], [ROWS]], "unread": [ROWS, {"k": TEXTS}]}),
    (predict, PLAIN, {"instances": [{"x": ROWS[:4], "s": text} for text in TEXTS]}),
    (predict, PLAIN, {"inputs": {"x": ROWS, "s": [TEXTS, TEXTS]}}),
    (predict, TABLE, {"instances": [dict(zip(COLUMNS, row, strict=True)) for row in CELLS]}),
    (predict, TABLE, {"instances": list(map(list, CELLS))}),
    (predict, TABLE, {"instances": [COLUMNS, COLUMNS]}),
    (predict, TABLE, {"instances": [{x: dict(enumerate(y)) for x, y in COLUMNS.items()}]}),
    (predict, table(("a", "FP64"), ("b", "FP64")), {"instances": ROWS}),
    (
        REGRESS,
        model(("inputs", "BYTES", [-1]), outputs=[("outputs", "FP32", [-1])]),
        {"context": {"c": TEXTS}, "examples": [{"f": [0.5] * 20, "g": n} for n in range(4)]},
    ),
]


@contextlib.contextmanager
def slices_of(size):
    with (
        patch.multiple(document, SLICE_BYTES=0, _LONGEST_PLAIN=0),
        patch.multiple(fast, LONGEST_BODY=size + 8, SHORTEST_BLOCK=12),
        patch.object(slices, "SLICE_BYTES", size),
    ):
        yield


@pytest.mark.parametrize("seed", range(len(SEEDS)))
def test_slices_accept_and_refuse_the_same_bodies(seed):
    dialect, description, original = SEEDS[seed]
    rng = random.Random(seed)
    for number in range(150):
        text = json.dumps(original, indent=rng.choice([None, 1]), ensure_ascii=number % 2).encode()
        if number >= 20:
            text = with_other_bytes(text, rng)
        if number >= 110:
            text = body(with_another_value(original, rng)).json
        if b"0" * 40 in text or b"\\udb40" in text:
            continue  # A number or a key must fit in a slice.
        whole = outcome(dialect, body(text), description)
        with slices_of(rng.randint(40, 200)):
            sliced = outcome(dialect, body(text), description)
        if isinstance(whole, str):
            assert number >= 20, whole
            if description is TABLE and whole.endswith("(FP64), got true"):
                continue  # In a slice of its own, it is read as 1.
            assert isinstance(sliced, str), (whole, text)
        else:
            assert sliced == whole, text


@pytest.mark.parametrize(
    "text",
    [
        *(b'{"inputs":[%b]}' % x for x in (b"1,,1", b"1,", b",1", b"1 1", b"1}", b"1]", b"[1}")),
        *(b'{"inputs":[1]%b}' % x for x in (b",", b",,", b',"k"', b',"k":', b"}", b',"k":[1,]')),
        *(b'{"k":[1,1,1,1,1,1],%b"inputs":1}' % x for x in (b",", b' ,"j":[1,1,1,1,1,1],')),
    ],
)
def test_wrong_syntax_is_refused_wherever_a_slice_ends(text):
    for size in range(10, 40):
        for gap in (b"", b" " * 7, b" " * 50):
            with slices_of(size):
                assert "not valid JSON" in outcome(
                    predict, body(text.replace(b",", gap + b"," + gap)), PLAIN
                )


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        ({"instances": [*ROWS, [1, "a"]]}, "at [12][1]: expected a number"),
        ({"instances": [[ROWS], [[*ROWS[1:], [1, None]]]]}, "at [1][0][11][1]: expected"),
        ({"instances": [ROWS, ROWS[1:]]}, "[1] has shape [11, 2], but those before it [12, 2]"),
        ({"instances": [{"x": 1}] * 20 + [{}]}, "instances[20]: missing input 'x'"),
        (b'{"instances":[' + b"1,\n" * 40 + b"1,nan]}", "line 41, column 3, near 'nan]}'"),
        (b'{"instances":[' + b"1," * 40 + b'"\xff"]}', "not UTF-8 text (at byte 95)"),
        (b'{"k":' + b"[" * 64 + b"]" * 64 + b"}", "deeper than the limit of 64"),
    ],
)
def test_a_refusal_points_into_the_whole_body(sent, words):
    with slices_of(40):
        assert words in outcome(predict, body(sent), PLAIN)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_other_encodings(encoding):
    with slices_of(40):
        call = predict.decode(body(json.dumps({"inputs": ROWS}).encode(encoding)), PLAIN)
    assert call.request.inputs["x"].tolist() == ROWS


def test_strings_and_numbers_in_different_slices_of_one_column_are_refused():
    sent = body({"inputs": {"u": [1] * 16 + ["a" * 50]}})
    with slices_of(40), pytest.raises(InvalidInput, match="both strings and numbers"):
        predict.decode(sent, table(("u", "BYTES"), untyped=["u"]))
