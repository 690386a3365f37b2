import asyncio
import gzip
import random
import zlib

import pytest

from tensorgate import InvalidInput
from tensorgate.http.inference.compression import compress, inflater_for, reply_coding

DATA = random.Random(0).randbytes(100_000) + bytes(9 << 20)
SMALL = gzip.compress(b"hello")


def inflate(coding, data, chunk_size):
    async def pieces():
        inflater = inflater_for(coding)
        found = [
            piece
            for start in range(0, len(data), chunk_size)
            async for piece in inflater.feed(data[start : start + chunk_size])
        ]
        inflater.finish()
        return found

    return asyncio.run(pieces())


@pytest.mark.parametrize("chunk_size", [1000, 1 << 20])
@pytest.mark.parametrize("size", [0, 5, 64 << 10, len(DATA)])
@pytest.mark.parametrize(("coding", "codec"), [("gzip", gzip), ("deflate", zlib)])
def test_both_directions(coding, codec, size, chunk_size):
    data = DATA[:size]
    packed = b"".join(asyncio.run(compress([data[:3], memoryview(data)[3:]], coding)))
    assert codec.decompress(packed) == data
    pieces = inflate(coding.upper().encode(), packed, chunk_size)
    assert b"".join(pieces) == data
    assert max(map(len, pieces)) <= 4 << 20


@pytest.mark.parametrize("chunk_size", [1, len(SMALL), 1000])
def test_gzip_members_are_joined(chunk_size):
    assert b"".join(inflate(b"gzip", SMALL * 3, chunk_size)) == b"hello" * 3


@pytest.mark.parametrize(
    ("coding", "data"),
    [
        (b"gzip", b""),
        (b"gzip", b"{}"),
        (b"gzip", SMALL[:-1]),
        (b"gzip", SMALL[:-5] + b"\0" + SMALL[-4:]),
        (b"gzip", SMALL + b"junk"),
        (b"deflate", SMALL),
        (b"deflate", zlib.compress(b"hello") * 2),
    ],
    ids=["empty", "plain", "cut", "checksum", "junk", "mislabelled", "twice"],
)
def test_a_corrupt_stream_is_refused(coding, data):
    with pytest.raises(InvalidInput, match=coding.decode()):
        inflate(coding, data, 1000)


@pytest.mark.parametrize(
    ("accepted", "chosen"),
    [
        (b"gzip", "gzip"),
        (b"gzip, deflate, br", None),
        (b"gzip;q=0.5, DEFLATE; q=0.8, br", "deflate"),
        (b"deflate;q=0.5, gzip;q=0.5", "deflate"),
        (b"gzip;q=0.5, identity", None),
        (b"gzip;q=0", None),
        (b"gzip;q=much", None),
    ],
)
def test_a_reply_is_compressed_only_when_that_was_meant(accepted, chosen):
    assert reply_coding(accepted) == chosen
