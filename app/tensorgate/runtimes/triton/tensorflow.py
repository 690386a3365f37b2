"""Serves a SavedModel or a GraphDef as Triton's TensorFlow backend does."""

import json
from dataclasses import replace
from typing import Any

from tensorgate.contract import DEFAULT_SIGNATURE, Description, Request, Signature, Tensors
from tensorgate.errors import ConfigError, LoadFailure
from tensorgate.runtimes.base import ModelSource
from tensorgate.runtimes.faults import cause_of
from tensorgate.runtimes.frameworks.devices import CPU
from tensorgate.runtimes.tensorflow.saved_model import SavedModelRuntime
from tensorgate.runtimes.tensorflow.session import open_session
from tensorgate.runtimes.triton import graph, loading
from tensorgate.runtimes.triton.config import controls_of
from tensorgate.runtimes.triton.interface import Interface
from tensorgate.util.text import quote, unknown

# isort: split
# After `saved_model`, which sets TensorFlow's log level.
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

_INTERNAL_PREFIX = "__saved_model_"


class TritonSavedModelRuntime(SavedModelRuntime):
    """One signature of a SavedModel in a Triton repository."""

    def __init__(self, source: ModelSource) -> None:
        self._config = loading.own_config(source)
        parameters, own = loading.Parameters(source), source.config.saved_model
        with loading.blaming_the_config(source):
            options = {
                "tags": [parameters.text("TF_GRAPH_TAG", "serve")],
                "intra_op_threads": parameters.count("TF_NUM_INTRA_THREADS"),
                "inter_op_threads": parameters.count("TF_NUM_INTER_THREADS"),
                "warmup_passes": 0,  # TF-Serving's records do not follow this config.
            }
        self._signature_name = parameters.text("TF_SIGNATURE_DEF")
        self._init_ops_file = parameters.text("TF_INIT_OPS_FILE")
        parameters.warn_of_the_rest()
        options |= own.model_dump(include=own.model_fields_set - {"warmup_passes"})
        changes: dict[str, Any] = {"saved_model": own.model_copy(update=options)}
        if (gpu := loading.placed_gpu(source)) is None:
            changes["device"] = CPU
        self._source = replace(source, config=source.config.model_copy(update=changes))
        self._session, self._device = open_session(self._source, gpu)
        self._functions = {}
        loading.note_device(self._config, source, self._device)

    async def start(self) -> None:
        with loading.blaming_the_config(self._source):
            graph.check(self._config, await self._load())
            if self._init_ops_file:
                self._run_init_ops()
        self._interface = Interface(self._config, self._source.model_folder)
        self.description = replace(self._interface.describe("merged"), device=self._device)
        self.warmups = self._interface.warmups()

    async def _load(self) -> Signature:
        await super().start()
        graph.complete(self._config, self.description.signature(), adds_inputs=True)
        return self.description.signature()

    def _describe(self, definitions: Any) -> Description:
        names = sorted(name for name in definitions if not name.startswith(_INTERNAL_PREFIX))
        name = self._signature_name or (names[0] if len(names) == 1 else DEFAULT_SIGNATURE)
        if name not in names:
            problem = unknown("signature", name, names)
            raise ConfigError(f"{problem}; choose one with the parameter TF_SIGNATURE_DEF")
        return super()._describe({DEFAULT_SIGNATURE: definitions[name]})

    def _run_init_ops(self) -> None:
        source, name = self._source, self._init_ops_file
        version_folder = source.file.parents[source.file.name == "saved_model.pb"]
        file = (version_folder if (version_folder / name).exists() else source.model_folder) / name
        try:
            self._session.run(json.loads(file.read_bytes())["init_ops"])
        except (OSError, ValueError, LookupError, TypeError, tf.errors.OpError) as error:
            raise ConfigError(f"TF_INIT_OPS_FILE {quote(name)}: {cause_of(error)}") from None

    def run(self, request: Request) -> Tensors:
        inputs = self._interface.model_inputs(request)
        self._functions[DEFAULT_SIGNATURE].signature.check_complete(inputs)
        return self._interface.client_outputs(super().run(replace(request, inputs=inputs)))


class TritonGraphDefRuntime(TritonSavedModelRuntime):
    """A frozen graph in a Triton repository. The config names the nodes to feed and to fetch."""

    async def _load(self) -> Signature:
        config, file = self._config, self._source.file
        loading.require_tensors(config)
        try:
            with self._session.graph.as_default():
                tf.import_graph_def(tf.compat.v1.GraphDef.FromString(file.read_bytes()), name="")
        except (DecodeError, ValueError, tf.errors.OpError) as error:
            raise LoadFailure(f"{file}: cannot load it as a GraphDef: {cause_of(error)}") from None
        nodes = {operation.name for operation in self._session.graph.get_operations()}
        definition = SignatureDef()
        inputs = [*(entry["name"] for entry in config["input"]), *controls_of(config)]
        outputs = [entry["name"] for entry in config["output"]]
        for names, tensors in ((inputs, definition.inputs), (outputs, definition.outputs)):
            for name in names:
                node, _, index = name.partition(":")
                if node not in nodes:
                    raise ConfigError(unknown("node", node, sorted(nodes), "the graph"))
                tensors[name].name = f"{node}:{index or 0}"
        self._signature_name = DEFAULT_SIGNATURE
        return self._describe({DEFAULT_SIGNATURE: definition}).signature()
