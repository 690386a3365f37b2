import numpy as np
from functions import MODELS
from mlserver import MLModel
from mlserver.types import InferenceRequest, InferenceResponse, ResponseOutput


class Adapter(MLModel):
    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        datatype, function, _ = MODELS[self.name]
        (tensor,) = payload.inputs
        # Plain NumPy: MLServer's codecs add a pass for NaNs, and re-encode every string.
        dtype = object if datatype == "BYTES" else np.float32
        y = function(np.array(tensor.data.root, dtype).reshape(tensor.shape))
        output = ResponseOutput(name="y", datatype=datatype, shape=y.shape, data=y.ravel().tolist())
        return InferenceResponse(model_name=self.name, outputs=[output])
