"""Requests and outcomes as plain tuples, which pickle several times faster than the objects do."""

from dataclasses import fields
from operator import attrgetter
from pickle import PickleBuffer
from typing import Any, TypeAlias

import numpy as np

from tensorgate.contract import Outcome, Request, Tensors
from tensorgate.errors import Fault
from tensorgate.tensors.datatypes import object_array

Packed: TypeAlias = list[tuple[str, str, tuple[int, ...], Any]]

_all_but_inputs = attrgetter(*(field.name for field in fields(Request)[1:]))


def pack_request(request: Request) -> tuple[Packed, tuple[Any, ...]]:
    return _pack(request.inputs), _all_but_inputs(request)


def unpack_request(packed: tuple[Packed, tuple[Any, ...]]) -> Request:
    return Request(_unpack(packed[0]), *packed[1])


def pack_outcome(outcome: Outcome) -> Packed | Fault:
    return _pack(outcome) if isinstance(outcome, dict) else outcome


def unpack_outcome(packed: Packed | Fault) -> Outcome:
    return _unpack(packed) if isinstance(packed, list) else packed


def _pack(tensors: Tensors) -> Packed:
    packed: Packed = []
    for name, array in tensors.items():
        code, flat = array.dtype.char, array.ravel()
        packed.append(
            (name, code, array.shape, flat.tolist() if code == "O" else PickleBuffer(flat.data))
        )
    return packed


def _unpack(packed: Packed) -> Tensors:
    tensors = {}
    for name, code, shape, data in packed:
        flat = object_array(data) if code == "O" else np.frombuffer(data, code)
        tensors[name] = flat.reshape(shape)
    return tensors
