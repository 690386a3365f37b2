"""Mutated bodies are read or refused in a short, printable message; nothing else may happen."""

import copy
import random
import struct
from unittest.mock import patch

import pytest

from tensorgate.protocols.kserve import infer
from tensorgate.protocols.tfserving import predict
from tensorgate.tensors.json import fast
from tests.protocols.calls import body, model, only_the_general_reader, outcome

ROUNDS = 4000
MODEL = model(("x", "FP32", [-1, 2]), ("n", "UINT8", None, True), ("s", "BYTES", None, True))
X = {"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [[1.5, -2], [3e4, 4]]}
N = {"name": "n", "datatype": "UINT8", "shape": [2], "parameters": {"binary_data_size": 2}}
S = {"name": "s", "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": 6}}
WANTED = [{"name": "y", "parameters": {"binary_data": True}}]
SEEDS = [
    (infer, {"id": "a", "inputs": [X], "outputs": WANTED, "parameters": {"timeout": 5}}, None),
    (infer, {"inputs": [X, N, S]}, b"\1\2" + struct.pack("<I", 2) + b"hi"),
    (predict, {"signature_name": "", "instances": [[1, 2.5], [3, 4]]}, None),
    (predict, {"instances": [{"x": [1, 2], "s": "a"}, {"x": [3, 4], "s": {"b64": "AA"}}]}, None),
    (predict, {"inputs": {"x": [[1, 2]], "n": 7, "s": [["a", {"b64": "aGk="}]]}}, None),
]
SPLICES = [
    *(bytes([byte]) for byte in b'[]{}",:\\-.e09 \0\n\x1b\xff'),
    *(b"NaN", b"null", b"1e999", b"\\ud800", b"\xef\xbb\xbf", b"9" * 5000, b"[" * 99, b"\\u0000"),
]
VALUES = [
    *(None, True, -1, 0, 2**31, 2**64, 10**400, 1.5, float("nan"), "", "x", "\ud800", "a" * 5000),
    *([], [[]], {}, [None], [2**31] * 32, [0, 2**63], [1] * 500, {"b64": 1}, {"b64": "é"}),
    {"\U000e0001" * 200 + str(n): n for n in range(50)},
]


def with_other_bytes(data, rng):
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(data))
        data = data[:start] + rng.choice([b"", *SPLICES]) + data[start + rng.randint(0, 3) :]
    return data


def with_another_value(document, rng):
    holder = document = copy.deepcopy(document)
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not isinstance(holder[key], dict | list) or rng.random() < 0.25:
            holder[key] = rng.choice(VALUES)
            return document
        holder = holder[key]


@pytest.mark.parametrize("seed", range(len(SEEDS)))
def test_mutated_bodies(seed):
    dialect, document, binary = SEEDS[seed]
    rng = random.Random(seed)
    accepted = 0
    for _ in range(ROUNDS):
        choice = rng.random()
        if choice < 0.5:
            sent = body(with_another_value(document, rng), binary)
        elif binary and choice < 0.7:
            sent = body(document, with_other_bytes(binary, rng))
        else:
            sent = body(with_other_bytes(body(document).json, rng), binary)
        with only_the_general_reader():
            general = outcome(dialect, sent, MODEL)
        with patch.object(fast, "SHORTEST_BLOCK", 8):
            tuned = outcome(dialect, sent, MODEL)
        if isinstance(general, str):
            for message in (general, tuned):
                assert message.isprintable(), sent
                assert len(message) < 1000, sent
        else:
            assert tuned == general, sent
            accepted += 1
    assert 0 < accepted < ROUNDS
