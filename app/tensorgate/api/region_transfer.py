"""Moves one call's tensors out of and into shared memory."""

import asyncio
from itertools import pairwise

from tensorgate.api.codec_scheduler import CodecScheduler
from tensorgate.api.shared_memory import Region, SharedMemoryApi, region_failure
from tensorgate.contract import Description, RegionPart, RegionTensors, Request, Tensors
from tensorgate.errors import InvalidInput, TooLarge
from tensorgate.tensors.binary import read_binary, write_binary
from tensorgate.tensors.datatypes import DATATYPES
from tensorgate.util.text import counted, quote

_BYTES_AT_ONCE = 1 << 20


class RegionTransfer:
    """It keeps the regions that it found, even if they are unregistered during the call."""

    def __init__(self, memory: SharedMemoryApi, tensors: RegionTensors, most_bytes: int) -> None:
        self._tensors = tensors
        self._regions: dict[str, Region] = {}
        self._written: set[str] = set()
        for name, part in (*((x.name, x.part) for x in tensors.inputs), *tensors.outputs.items()):
            self._regions[part.region] = region = memory.find(part.region)
            if part.offset + part.size > region.byte_size:
                raise InvalidInput(
                    f"tensor {quote(name)} ends at byte {part.offset + part.size}, but region "
                    f"{quote(region.name)} has {region.byte_size}"
                )
        self.input_size = sum(x.part.size for x in tensors.inputs)
        if self.input_size > most_bytes:
            raise TooLarge(
                f"the inputs in shared memory have {self.input_size} bytes, past the limit of "
                f"{most_bytes} (max_body_size); send less at a time"
            )

    def read_inputs(self, request: Request, description: Description) -> None:
        """Add them to the request, and complete it. Any thread may call this."""
        if self._tensors.inputs:
            inputs = list(request.inputs.items())
            for position, name, datatype, shape, part in self._tensors.inputs:
                data = self._regions[part.region].read(part.offset, part.size)
                inputs.insert(position, (name, read_binary(data, name, DATATYPES[datatype], shape)))
            request.inputs = description.signature(request.signature).complete(dict(inputs))

    async def write_outputs(self, outputs: Tensors, codec: CodecScheduler, work: int) -> None:
        """In slices on the event loop. A thread would go on writing after the call had ended."""
        for part, data in await codec.run(work, self._encode, outputs):
            region, done = self._regions[part.region], 0
            while done < len(data):
                done += region.write(part.offset + done, data[done : done + _BYTES_AT_ONCE])
                await asyncio.sleep(0)

    def _encode(self, outputs: Tensors) -> list[tuple[RegionPart, memoryview]]:
        """Raises before anything is written, unless all of them can be."""
        encoded, spans = [], []
        for name, part in self._tensors.outputs.items():
            if name not in outputs:
                continue
            if name in self._written:
                raise InvalidInput(
                    f"output {quote(name)} came in a second response, which would overwrite the "
                    "first; ask for it outside shared memory"
                )
            self._written.add(name)
            data, region = memoryview(write_binary(outputs[name])), self._regions[part.region]
            if len(data) > part.size:
                raise region_failure(
                    f"output {quote(name)} takes {counted(len(data), 'byte')}, but its "
                    f"shared_memory_byte_size is {part.size}"
                )
            if data:
                encoded.append((part, data))
                spans.append((region.inode, region.offset + part.offset, len(data), name))
        for (inode, start, size, name), (next_inode, next_start, _, other) in pairwise(
            sorted(spans)
        ):
            if inode == next_inode and start + size > next_start:
                raise InvalidInput(
                    f"outputs {quote(name)} and {quote(other)} overlap in shared memory"
                )
        return encoded
