"""An estimator whose default output is not `predict`: MLServer's predict_fn, or PREDICT_PROBA."""

from dataclasses import replace

from tensorgate.contract import DEFAULT_SIGNATURE
from tensorgate.errors import LoadFailure
from tensorgate.runtimes.base import ModelSource, Runtime
from tensorgate.runtimes.registry import runtime_for
from tensorgate.util.text import unknown


def load(source: ModelSource) -> Runtime:
    runtime = runtime_for(source.file, None)(source)
    description, config = runtime.description, source.manifest.config
    signature = description.signature()
    if config["method"] in signature.outputs:
        signature = replace(signature, usual_outputs=(config["method"],))
        signatures = {**description.signatures, DEFAULT_SIGNATURE: signature}
        runtime.description = replace(description, signatures=signatures)
    elif config["is_required"]:
        raise LoadFailure(
            f"{source.file}: {unknown('predict_fn', config['method'], signature.outputs)}"
        )
    return runtime
