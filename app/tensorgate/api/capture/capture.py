"""The recorders that the settings ask for."""

from typing import Any

from tensorgate.api.caller import Caller, Endpoint
from tensorgate.api.capture.files import LogFolder, RequestFile
from tensorgate.api.capture.predictions import Prediction
from tensorgate.api.capture.recorder import Recorder
from tensorgate.api.capture.requests import RecordedRequest
from tensorgate.engine.engine import Engine
from tensorgate.telemetry.metrics import DROPPED_PREDICTIONS, LOGGED_PREDICTIONS

_FILE_SIZE, _FOLDER_SIZE = 64 << 20, 1 << 30


class Capture:
    """Starts the samples of each call. Raises ConfigError if a path cannot be used."""

    def __init__(self, engine: Engine) -> None:
        settings = engine.settings
        size, models = settings.record_max_size, settings.path
        self._requests = self._predictions = None
        if path := settings.record_requests:
            file = RequestFile("record_requests", path, size or _FILE_SIZE, models)
            self._requests = Recorder(file, settings.record_fraction)
        if path := settings.log_predictions:
            folder = LogFolder("log_predictions", path, size or _FOLDER_SIZE, models)
            self._predictions = recorder = Recorder(folder, settings.log_predictions_fraction)
            engine.export(LOGGED_PREDICTIONS, lambda: recorder.written)
            engine.export(DROPPED_PREDICTIONS, lambda: recorder.dropped)

    def samples(
        self, endpoint: Endpoint[Any, Any], caller: Caller
    ) -> tuple[RecordedRequest | None, Prediction | None]:
        """Each is None if this call is not chosen for it."""
        request = prediction = None
        if self._requests and self._requests.chooses():
            request = RecordedRequest(self._requests)
        if self._predictions and self._predictions.chooses():
            prediction = Prediction(self._predictions, endpoint, caller)
        return request, prediction

    async def flush(self) -> None:
        for recorder in filter(None, (self._requests, self._predictions)):
            await recorder.flush()
