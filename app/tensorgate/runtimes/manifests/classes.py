"""Serves a class that was written for MLServer or KServe, through that server's own package.

A JSON body reaches the class as it came, because such classes declare little and read much.
Tensors from any other protocol are written as a v2 body first.
"""

import inspect
import json
import sys
import uuid
from abc import abstractmethod
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from tensorgate.contract import DEFAULT_SIGNATURE, Description, Request, Tensors, verbatim
from tensorgate.errors import InvalidInput, LoadFailure
from tensorgate.runtimes.base import ModelSource, Runtime
from tensorgate.runtimes.faults import broken_contract
from tensorgate.runtimes.manifests.tables import any_tensors, asked_for, signature_of
from tensorgate.runtimes.python.imports import ModelPackage
from tensorgate.tensors.conform import to_tensor
from tensorgate.tensors.datatypes import BY_DTYPE, DATATYPES, Array
from tensorgate.tensors.spec import TensorSpec
from tensorgate.util.text import in_own_environment, listing, quote, shorten


class _ClassRuntime(Runtime):
    is_async = True

    @abstractmethod
    async def _answer(self, protocol: str, document: Any) -> Any:
        """Returns the reply: a JSON value or, in KServe's v1, also its text."""

    async def run(self, request: Request) -> Tensors:
        if request.protocol:
            try:
                document = json.loads(request.inputs[""].item())
            except (ValueError, RecursionError) as error:
                raise InvalidInput(f"the body is not JSON: {shorten(str(error))}") from None
            return verbatim(self._encode(await self._answer(request.protocol, document)))
        inputs = [_entry(name, array) for name, array in request.inputs.items()]
        document = {"id": request.id or None, "parameters": request.parameters, "inputs": inputs}
        reply = await self._answer("v2", document)
        outputs = {entry["name"]: _array(entry) for entry in reply["outputs"]}
        return asked_for(outputs, request.outputs, self.description.signature())

    @abstractmethod
    def _encode(self, reply: Any) -> bytes: ...


class MLServerRuntime(_ClassRuntime):
    """The `MLModel` that a model-settings.json names."""

    def __init__(self, source: ModelSource) -> None:
        config = source.manifest.config
        subject = f"{source.file} asks for {config['asks']}, and"
        package = config["implementation"].partition(".")[0]
        is_mlservers = package.startswith("mlserver_")
        if source.refuses_pickles and package in ("mlserver_sklearn", "mlserver_mlflow"):
            raise LoadFailure(f"{subject} {package} reads pickles, but refuse_pickles is set")
        _require(subject, "mlserver", *([package] if is_mlservers else []))
        # MLServer does this only for the import, but it also runs in that folder.
        sys.path.insert(0, str(source.file.parent.resolve()))
        # MLServer's own reader fails on a byte order mark.
        file, classes = source.file.resolve(), import_module("mlserver.settings")
        document = json.loads(file.read_text("utf-8-sig"))
        settings = classes.ModelSettings.model_validate(document | {"_source": str(file)})
        settings.name = source.name
        settings.parameters = settings.parameters or classes.ModelParameters()
        settings.parameters.uri = config["uri"] or settings.parameters.uri or str(file.parent)
        self._model = settings.implementation(settings)
        self._request_class = import_module("mlserver.types").InferenceRequest
        self._error_class = import_module("mlserver.errors").MLServerError
        self._to_json = import_module("mlserver.rest.responses").encode_to_json_bytes

    async def start(self) -> None:
        self._model.ready = await self._model.load()
        if self._model.ready is False:
            raise LoadFailure(f"{type(self._model).__name__}.load returned False")
        inputs, outputs = (
            [
                TensorSpec(x.name, getattr(x.datatype, "value", x.datatype), x.shape)
                for x in side or ()
            ]
            for side in (self._model.inputs, self._model.outputs)
        )
        signatures = {DEFAULT_SIGNATURE: signature_of(any_tensors(inputs), outputs)}
        self.description = Description("mlserver", signatures, verbatim=("v2",))

    async def _answer(self, protocol: str, document: Any) -> Any:
        request = _validated(self._request_class, document)
        request.id = request.id or str(uuid.uuid4())
        try:
            response = await self._model.predict(request)
        except self._error_class as error:
            if error.status_code < 500:
                raise InvalidInput(str(error)) from None
            raise
        response.id = request.id
        return response.model_dump(exclude_unset=True, exclude_none=True)

    def _encode(self, reply: Any) -> bytes:
        return bytes(self._to_json(reply))

    async def close(self) -> None:
        await self._model.unload()


class KServeRuntime(_ClassRuntime):
    """The `kserve.Model` in a model.py."""

    def __init__(self, source: ModelSource) -> None:
        _require(f"{source.file} defines a kserve.Model, and", "kserve")
        self._kserve = import_module("kserve")
        self._request_class = import_module("kserve.protocol.rest.v2_datamodels").InferenceRequest
        self._package = ModelPackage(source.file.parent)
        try:
            self._model = self._construct(source)
        except BaseException:
            self._package.close()
            raise

    def _construct(self, source: ModelSource) -> Any:
        module = self._package.run(source.file)
        own = {
            x
            for x in vars(module).values()
            if isinstance(x, type) and x.__module__ == module.__name__
        }
        models = [
            x for x in own if issubclass(x, self._kserve.Model) and not own & {*x.__subclasses__()}
        ]
        if len(models) != 1:
            found = listing(sorted(x.__name__ for x in models))
            raise LoadFailure(
                f"{source.file}: expected one subclass of kserve.Model, found {found}"
            )
        signature = inspect.signature(models[0])
        known = dict.fromkeys(("name", "model_name"), source.name) | {
            "model_dir": str(source.file.parent)
        }
        arguments = {
            x: y for x, y in known.items() if x in signature.parameters
        } | source.config.parameters
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise LoadFailure(
                f"{source.file}: {models[0].__name__}(): {error}; its arguments are the "
                "[parameters] in model.toml"
            ) from None
        return models[0](**arguments)

    async def start(self) -> None:
        self._package.activate()
        if not self._model.ready and inspect.isawaitable(loading := self._model.load()):
            await loading
        self._model.start()
        signatures = {DEFAULT_SIGNATURE: signature_of([], [])}
        self.description = Description("kserve", signatures, verbatim=("tfserving", "v2"))

    async def _answer(self, protocol: str, document: Any) -> Any:
        self._package.activate()
        try:
            if protocol == "v2":
                request = _validated(self._request_class, document)
                document = self._kserve.InferRequest.from_inference_request(
                    request, self._model.name
                )
            reply, _ = await self._model(document, headers={})
            if isinstance(reply, self._kserve.InferResponse):
                reply, json_length = reply.to_rest()
                if json_length is not None:
                    raise InvalidInput("this model's binary outputs need a binary request")
        except self._kserve.errors.InvalidInput as error:
            raise InvalidInput(str(error)) from None
        if protocol == "v2" and not (isinstance(reply, dict) and "outputs" in reply):
            raise broken_contract(
                "a v2 request needs an InferResponse; try /v1/models/NAME:predict"
            )
        return reply

    def _encode(self, reply: Any) -> bytes:
        if isinstance(reply, str | bytes):
            return reply.encode() if isinstance(reply, str) else reply
        orjson = import_module("orjson")  # KServe needs it too, and writes with these options.
        return bytes(
            orjson.dumps(reply, option=orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY)
        )

    async def close(self) -> None:
        try:
            self._model.stop()
        finally:
            self._package.close()


def _require(subject: str, *modules: str) -> None:
    if all(map(find_spec, modules)):
        return
    packages = " ".join(modules).replace("_", "-")
    fix = (
        f"run: {sys.executable} -m pip install {packages}"
        if in_own_environment.is_set()
        else f"in the model's folder, run: python3 -m venv .venv && "
        f".venv/bin/pip install {packages}; "
        'add the model\'s own packages, and write python = ".venv" in its model.toml'
    )
    raise LoadFailure(f"{subject} that needs {packages}, which is not installed; {fix}")


def _validated(request_class: Any, document: Any) -> Any:
    try:
        return request_class.model_validate(document)
    except ValueError as error:
        raise InvalidInput(
            f"not a v2 request: {shorten(' '.join(str(error).split()), 400)}"
        ) from None


def _entry(name: str, array: Array) -> dict[str, Any]:
    data = array.ravel().tolist()
    if array.dtype.hasobject:
        data = list(map(_text_if_possible, data))
    return {
        "name": name,
        "datatype": BY_DTYPE[array.dtype].name,
        "shape": list(array.shape),
        "data": data,
    }


def _text_if_possible(element: bytes | None) -> str | bytes | None:
    """As a JSON body would have given it."""
    try:
        return None if element is None else element.decode()
    except UnicodeDecodeError:
        return element


def _array(entry: dict[str, Any]) -> Array:
    datatype = DATATYPES[getattr(entry["datatype"], "value", entry["datatype"])]
    try:
        data = entry["data"]
        array = (
            to_tensor(np.array(data, object)) if datatype.kind == "bytes" else datatype.cast(data)
        )
        return array.reshape(entry["shape"])
    except (ValueError, TypeError) as error:
        raise broken_contract(f"output {quote(entry['name'])}: {error}") from None
