from typing import Any

import kserve
import orjson
from functions import MODELS
from kserve.constants.constants import FASTAPI_APP_IMPORT_STRING
from kserve.protocol.rest.server import RESTServer


class Adapter(kserve.Model):
    async def predict(self, payload: kserve.InferRequest, headers: Any = None) -> Any:
        datatype, function, _ = MODELS[self.name]
        y = function(payload.inputs[0].as_numpy())
        output = {"name": "y", "shape": list(y.shape), "datatype": datatype}
        if wanted := payload.request_outputs:  # Only a binary request lists its outputs.
            outputs = [kserve.InferOutput(**output, data=y)]
            return kserve.InferResponse("", self.name, outputs, requested_outputs=wanted)
        # KServe sends bytes as they are. It would convert any other reply element by element.
        output["data"] = y.ravel().tolist() if datatype == "BYTES" else y.ravel()
        reply = {"model_name": self.name, "outputs": [output]}
        return orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY)


def main() -> None:
    """As `ModelServer.start`, which listens on every address and leaves one worker off uvloop."""
    server = kserve.ModelServer()
    for name in MODELS:
        model = Adapter(name)
        model.load()
        server.register_model(model)
    rest = RESTServer(
        FASTAPI_APP_IMPORT_STRING,
        server.dataplane,
        server.model_repository_extension,
        server.http_port,
        event_loop="uvloop",
    )
    rest.config.host = "127.0.0.1"
    rest.run()


if __name__ == "__main__":
    main()
