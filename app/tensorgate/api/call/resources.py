"""What the calls of one worker share."""

from tensorgate.api.cache import ResponseCache
from tensorgate.api.codec_scheduler import CodecScheduler
from tensorgate.api.faults import FaultReporter
from tensorgate.api.in_flight import InFlightCalls
from tensorgate.api.observer import RequestObserver
from tensorgate.api.rollout.copies import Shadows
from tensorgate.api.rollout.split import TrafficSplit
from tensorgate.api.shared_memory import SharedMemoryApi
from tensorgate.engine.engine import Engine
from tensorgate.telemetry.metrics import HELD_BYTES


class Resources:
    """The budget, routing, cache and reporting behind every call. The event loop owns them."""

    shadows: Shadows

    def __init__(self, engine: Engine) -> None:
        self.settings = settings = engine.settings
        self.engine = engine
        self.in_flight = InFlightCalls(settings)
        engine.export(HELD_BYTES, lambda: self.in_flight.held)
        self.codec = CodecScheduler()
        self.cache = ResponseCache(engine, self.codec)
        self.faults = FaultReporter(settings.hide_model_errors)
        self.observer = RequestObserver(engine)
        self.shared_memory = SharedMemoryApi(settings)
        self.split = TrafficSplit(engine)
