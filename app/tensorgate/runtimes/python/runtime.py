"""Serves a `Model` subclass, from a `model.py` or from an installed plug-in."""

import contextlib
import copy
import inspect
import pkgutil
from collections.abc import AsyncGenerator, Awaitable, Generator, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from numbers import Integral
from typing import Any

from tensorgate.contract import Address, Description, Request, Tensors
from tensorgate.errors import BadCall, LoadFailure, ModelFailure, NotFound, Reason
from tensorgate.model import Context, Model
from tensorgate.runtimes.base import ModelSource, Runtime
from tensorgate.runtimes.faults import broken_contract, cause_of, trace_of
from tensorgate.runtimes.python.imports import ModelPackage
from tensorgate.runtimes.python.ownership import conform_or_borrow, copy_shared
from tensorgate.runtimes.server_client import Services, plain_text
from tensorgate.tensors.conform import to_tensor
from tensorgate.tensors.datatypes import DATATYPES
from tensorgate.tensors.spec import TensorSpec, fits
from tensorgate.util.text import listing, quote, unknown

_fits = lru_cache(maxsize=1024)(fits)


class PythonRuntime(Runtime):
    """A `tensorgate.Model` from a `model.py`."""

    checks_outputs = True

    def __init__(self, source: ModelSource) -> None:
        self._file = source.file
        self._package = ModelPackage(source.file.parent)
        self._loaded = False
        self._server = source.server
        try:
            model_class = self._find_class()
            # Set before __init__, which may want them too.
            self._model = model = model_class.__new__(model_class)
            self._set_attributes(model, source)
            model_class.__init__(model)
            self._takes_context = self._count_arguments(model_class) > 1
        except BaseException:
            self._package.close()
            raise
        yields_async = inspect.isasyncgenfunction(model.predict)
        self._streams = yields_async or inspect.isgeneratorfunction(model.predict)
        self._predicts_async = yields_async or inspect.iscoroutinefunction(model.predict)
        self.overlaps = self._predicts_async
        self.is_async = self._predicts_async or any(
            map(inspect.iscoroutinefunction, (model.load, model.unload))
        )

    def _set_attributes(self, model: Model, source: ModelSource) -> None:
        model.path = source.file.parent
        model.parameters = copy.deepcopy(source.config.parameters)

    def _find_class(self) -> type[Model]:
        module = self._package.run(self._file)
        classes = {
            value
            for value in vars(module).values()
            if isinstance(value, type) and issubclass(value, Model) and value is not Model
        }
        classes = {cls for cls in classes if cls.__module__ == module.__name__} or classes
        leaves = [cls for cls in classes if not any(cls in other.__mro__[1:] for other in classes)]
        if len(leaves) != 1:
            found = listing(sorted(cls.__name__ for cls in leaves))
            raise LoadFailure(
                f"{self._file}: expected one subclass of tensorgate.Model, found {found}"
            )
        return leaves[0]

    def _count_arguments(self, model_class: type[Model]) -> int:
        predict = getattr(self._model, "predict", None)
        if callable(predict):
            signature = inspect.signature(predict)
            # In predict(self, inputs, threshold=0.5) the default is the model's own.
            for count in (2, 1) if "context" in signature.parameters else (1, 2):
                try:
                    signature.bind(*[None] * count)
                except TypeError:
                    continue
                return count
        raise LoadFailure(
            f"{self._where(model_class)} needs a predict(self, inputs) or "
            "predict(self, inputs, context) method"
        )

    def _where(self, model_class: type[Model]) -> str:
        try:
            file, line = inspect.getfile(model_class), inspect.getsourcelines(model_class)[1]
        except (OSError, TypeError):
            return f"{self._file}: {model_class.__name__}"
        return f"{file}:{line}: {model_class.__name__}"

    async def start(self) -> None:
        self._package.activate()
        if inspect.isawaitable(loading := self._model.load()):
            await loading
        self._loaded = True
        description = Description.of("python", self._specs("inputs"), self._specs("outputs"))
        self.description = replace(description, streams=self._streams)
        self._outputs = self.description.signature().outputs

    def _specs(self, attribute: str) -> list[TensorSpec]:
        specs = getattr(self._model, attribute)
        if not isinstance(specs, list | tuple) or not all(type(s) is TensorSpec for s in specs):
            problem = "must be a list of TensorSpec"
        elif len({spec.name for spec in specs}) != len(specs):
            problem = f"repeats a name: {listing([spec.name for spec in specs])}"
        elif not specs and attribute == "outputs":
            problem = 'is not set; declare them, as in [TensorSpec("y", "FP32", [-1])]'
        else:
            return list(specs)
        raise LoadFailure(f"{self._where(type(self._model))}.{attribute} {problem}")

    def run(self, request: Request) -> Tensors | Awaitable[Tensors]:
        self._package.activate()
        if self._takes_context:
            result = self._model.predict(request.inputs, self._context(request))
        else:
            result = self._model.predict(request.inputs)
        if self._streams:
            return (self._send_later if self._predicts_async else self._send)(result, request)
        if self._predicts_async:
            return self._check_later(result, request)
        outputs = self._check(result, request)
        del result  # Or it would count as the model's reference to them.
        return outputs if self.may_share_outputs else copy_shared(outputs)

    def _context(self, request: Request) -> Context:
        def call(model: str, inputs: Mapping[str, Any], version: object) -> tuple[Address, Request]:
            tensors = {
                plain_text(x, "an input's name"): to_tensor(value) for x, value in inputs.items()
            }
            if isinstance(version, Integral):
                version = str(version)
            choice = None if version is None else plain_text(version, "a version that is no int")
            return Address.of(plain_text(model, "the model's name"), choice), Request(
                tensors,
                (),
                id=request.id,
                deadline=request.deadline,
                routing_key=request.routing_key,
            )

        def infer(model: str, inputs: Mapping[str, Any], version: int | str | None = None) -> Any:
            with _as_own_mistake(model, request):
                return self._server.ask(Services.infer, *call(model, inputs, version))

        async def infer_later(
            model: str, inputs: Mapping[str, Any], version: int | str | None = None
        ) -> Any:
            with _as_own_mistake(model, request):
                return await self._server.ask_async(Services.infer, *call(model, inputs, version))

        # A copy, because the steps of an ensemble and the reruns of a batch share the original.
        parameters = {
            key: copy.deepcopy(value) if isinstance(value, dict | list) else value
            for key, value in request.parameters.items()
        }
        caller = infer_later if self._predicts_async else infer
        return Context(request.id, parameters, list(request.outputs), caller)

    def _send(self, results: Generator[object], request: Request) -> Tensors:
        """When the caller leaves, the generator is closed at its next yield."""
        with contextlib.closing(results):
            for result in results:
                outputs = copy_shared(self._check(result, request))
                if not self._server.ask(Services.respond, request.call_id, [outputs], False):
                    break
        self._server.tell(Services.respond, request.call_id, [], True)
        return {}

    async def _send_later(self, results: AsyncGenerator[object], request: Request) -> Tensors:
        async with contextlib.aclosing(results):
            async for result in results:
                outputs = copy_shared(self._check(result, request))
                if not await self._server.ask_async(
                    Services.respond, request.call_id, [outputs], False
                ):
                    break
        self._server.tell(Services.respond, request.call_id, [], True)
        return {}

    async def _check_later(self, result: Awaitable[object], request: Request) -> Tensors:
        return copy_shared(self._check(await result, request))

    def _check(self, result: object, request: Request) -> Tensors:
        """The outputs may still be the model's own arrays, until `copy_shared`."""
        if not isinstance(result, (dict, Mapping)):
            raise broken_contract(
                f"predict must return a dict with {listing(self._outputs)}, "
                f"got {type(result).__name__}"
            )
        outputs = {}
        for name, value in result.items():
            spec = self._outputs.get(name)
            if spec is None:
                raise broken_contract(
                    f"it returned the {unknown('output', str(name), self._outputs)}"
                )
            if name not in request.outputs:
                continue
            try:
                outputs[spec.name] = array = conform_or_borrow(value, DATATYPES[spec.datatype])
            except (ValueError, TypeError) as error:
                raise broken_contract(f"output {quote(name)}: {error}") from None
            if not _fits(array.shape, spec.shape):
                raise broken_contract(
                    f"output {quote(name)}: declared with shape {list(spec.shape or ())}, "
                    f"got {list(array.shape)}"
                )
        if len(outputs) < len(request.outputs):
            for name in request.outputs:
                if name not in outputs and not self._outputs[name].optional:
                    raise broken_contract(f"output {quote(name)} is declared but was not returned")
        return outputs

    async def close(self) -> None:
        try:
            self._package.activate()
            if self._loaded and inspect.isawaitable(unloading := self._model.unload()):
                await unloading
        finally:
            self._package.close()


class PlugInRuntime(PythonRuntime):
    """The class comes from another package's entry point, and the model's file is its data."""

    def __init__(self, source: ModelSource, class_name: str) -> None:
        self._class_name = class_name
        super().__init__(source)

    def _set_attributes(self, model: Model, source: ModelSource) -> None:
        super()._set_attributes(model, source)
        model.file = source.file

    def _find_class(self) -> type[Model]:
        where = f"{self._file}: its plug-in {self._class_name}"
        try:
            found = pkgutil.resolve_name(self._class_name)
        except Exception as error:
            cause = f"{where} cannot be imported: {cause_of(error)}"
            raise LoadFailure(cause, trace=trace_of(error)) from None
        if not (isinstance(found, type) and issubclass(found, Model)):
            raise LoadFailure(f"{where} is not a subclass of tensorgate.Model")
        return found


@contextlib.contextmanager
def _as_own_mistake(model: str, request: Request) -> Iterator[None]:
    """A wrong call to another model is this model's failure, and no fault of its caller's."""
    try:
        yield
    except (BadCall, NotFound) as fault:
        texts = (array for array in request.inputs.values() if array.dtype == object)
        if isinstance(fault, NotFound) and any(model.encode() in array.flat for array in texts):
            raise ModelFailure(str(fault)) from None  # The caller chose the name.
        raise ModelFailure(str(fault), reason=Reason.BAD_CALL) from None
