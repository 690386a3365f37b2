import asyncio
import gzip
import random
import threading
import zlib

import numpy as np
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
    assert max(map(len, pieces)) <= 1 << 20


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


@pytest.mark.parametrize(
    ("accepted", "agent", "chosen"),
    [
        (b"gzip", b"Go-http-client/1.1", None),
        (b"gzip", b"okhttp/4.12.0", None),
        (b"gzip;q=1", b"Go-http-client/1.1", "gzip"),
        (b"gzip", b"python/gevent-http-client-2.6.2", "gzip"),
    ],
)
def test_a_librarys_default_gzip_is_not_a_choice(accepted, agent, chosen):
    assert reply_coding(accepted, agent) == chosen


def test_a_large_reply_is_stored_if_it_would_hardly_shrink():
    floats = np.random.default_rng(0).random(150_000, np.float32)
    for data, is_stored in [(floats.tobytes(), True), (str(floats.tolist()).encode(), False)]:
        packed = b"".join(asyncio.run(compress([b"{}", memoryview(data)], "gzip")))
        assert gzip.decompress(packed) == b"{}" + data
        assert (len(packed) > len(data)) == is_stored


@pytest.mark.parametrize("member_size", [0, 60_000])
def test_many_bodies_of_many_members_leave_the_loop_its_turns_and_use_few_threads(member_size):
    body = gzip.compress(bytes(member_size)) * 100

    async def count(sizes):
        async for piece in inflater_for(b"gzip").feed(body):
            sizes.append(len(piece))

    async def flood():
        sizes = []
        tasks = [asyncio.create_task(count(sizes)) for _ in range(20)]
        await asyncio.sleep(0)
        assert sum(sizes) <= 20 * (64 << 10)
        assert not any(task.done() for task in tasks)
        await asyncio.gather(*tasks)
        assert sum(sizes) == 20 * 100 * member_size

    asyncio.run(flood())
    assert 1 <= sum("zlib" in thread.name for thread in threading.enumerate()) <= 4
