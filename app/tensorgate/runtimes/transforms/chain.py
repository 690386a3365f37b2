"""What happens to a request before the model gets it, and to the outputs afterwards."""

import asyncio

from tensorgate.contract import Description, Outcome, Request
from tensorgate.errors import Fault
from tensorgate.runtimes.base import ModelSource
from tensorgate.runtimes.faults import as_call_fault
from tensorgate.runtimes.transforms.classes import Classes
from tensorgate.runtimes.transforms.images import ImageInputs


class Transforms:
    """The transforms that a model's config asks for. `description` is what its callers see."""

    def __init__(self, source: ModelSource, description: Description) -> None:
        self._source = source
        self._images: ImageInputs | None = None
        self._classes: Classes | None = None
        if source.config.images:
            self._images = ImageInputs(source, description)
            description = self._images.description
        if source.config.classes:
            self._classes = Classes(source, description)
            description = self._classes.description
        self.description = description
        self.is_empty = not (self._images or self._classes)

    async def for_the_model(self, request: Request) -> Request | Fault:
        try:
            if (images := self._images) and images.are_in(request):
                if self._source.config.execution == "inline":
                    request = await asyncio.to_thread(images.decoded, request)
                else:
                    request = images.decoded(request)
        except BaseException as error:
            return as_call_fault(error, self._source.name)
        return self._classes.for_the_model(request) if self._classes else request

    def for_the_caller(self, request: Request, outcome: Outcome) -> Outcome:
        try:
            return self._classes.for_the_caller(request, outcome) if self._classes else outcome
        except Exception as error:
            return as_call_fault(error, self._source.name)
