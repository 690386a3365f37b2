"""Bodies that a model reads itself, because it was written for the server that defines them."""

from dataclasses import dataclass
from io import BytesIO

from tensorgate.contract import Description, Request, Response, verbatim
from tensorgate.errors import InvalidInput
from tensorgate.protocols.base import Body, Decoded, Decoder, Reply
from tensorgate.protocols.tables.media import PARQUET_TYPE, Format
from tensorgate.protocols.tables.parquet import ParquetFile
from tensorgate.protocols.tables.request import unpacking_limit
from tensorgate.protocols.tfserving import predict


@dataclass(slots=True)
class VerbatimCall:
    """A request whose body goes to the model as it came, and whose reply the model writes."""

    request: Request

    def reply(self, response: Response) -> Reply:
        return Reply(response.outputs[""].item())


def or_else(protocol: str, decode: Decoder, came: Format = "json") -> Decoder:
    """`decode`, but for a model that reads the JSON bodies of `protocol` itself."""

    def choose(body: Body, description: Description) -> Decoded[Reply]:
        if protocol in description.verbatim and body.binary is None:
            if body.json.startswith(b"PAR1") and body.json.endswith(b"PAR1"):
                if came != "parquet":  # Only then does this run off the event loop.
                    raise InvalidInput(f"Parquet needs Content-Type: {PARQUET_TYPE.decode()}")
                ParquetFile(BytesIO(body.json), unpacking_limit(body)).charge_all()
            return VerbatimCall(Request(verbatim(body.json), (), protocol=protocol))
        return decode(body, description)

    return choose


def decode_invocation(body: Body, description: Description) -> Decoded[Reply]:
    """MLflow's /invocations for any other model: `:predict`, always answered in rows."""
    call = predict.decode(body, description)
    call.in_rows = True
    return call
