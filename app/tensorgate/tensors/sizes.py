"""How much memory tensors take."""

from collections.abc import Mapping

from tensorgate.tensors.datatypes import Array

_BYTES_OBJECT = 48  # What each element of a BYTES tensor takes beside its content.
_MEASURED_ELEMENTS = 16


def size_in_memory(tensors: Mapping[str, Array], is_exact: bool = False) -> int:
    size = 0
    for array in tensors.values():
        size += array.nbytes
        if array.dtype.hasobject:
            size += _BYTES_OBJECT * array.size + text_size(array, is_exact)
    return size


def text_size(array: Array, is_exact: bool = False) -> int:
    """The length of all of a BYTES tensor's elements, by default estimated from a sample."""
    step = 1 if is_exact else array.size // _MEASURED_ELEMENTS or 1
    return step * sum(map(len, filter(None, array.ravel()[::step].tolist())))
