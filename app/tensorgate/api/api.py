"""The one object that a transport is given."""

from tensorgate.api.auth import Keys
from tensorgate.api.inference import InferenceApi
from tensorgate.api.models import ModelsApi
from tensorgate.api.nested_calls import NestedCalls
from tensorgate.api.rollout.copies import Shadows
from tensorgate.api.shadow import ShadowRunner
from tensorgate.engine.engine import Engine


class Api:
    """One worker's data plane. Raises ConfigError if a key file or the like cannot be used."""

    def __init__(self, engine: Engine) -> None:
        self.settings = engine.settings
        self.keys = Keys(engine.settings)
        self.inference = InferenceApi(engine, self.keys)
        run_copy = ShadowRunner(self.inference).run
        self.inference.shadows = Shadows(engine, self.inference.in_flight, run_copy)
        self.shared_memory = self.inference.shared_memory
        self.models = ModelsApi(engine, self.keys)
        self.nested_calls = NestedCalls(self.inference)
