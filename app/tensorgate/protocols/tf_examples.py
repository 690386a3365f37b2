"""TF-Serving's `:classify` and `:regress`, which need a signature that takes `tf.Example`s."""

from tensorgate.errors import InvalidInput
from tensorgate.inference import Description
from tensorgate.protocols.tf_predict import chosen_signature
from tensorgate.protocols.wire import Body, Call
from tensorgate.tensors.json_document import parse_object
from tensorgate.wording import quote


def decode(body: Body, description: Description) -> Call:
    signature = chosen_signature(parse_object(body.json), description)
    raise InvalidInput(
        f"signature {quote(signature.name)} is not for :classify or :regress; use :predict"
    )
