"""The bodies as OpenAPI describes them. Requests are read by `protocols`, never through these."""

from typing import Any

from tensorgate.protocols.openai.members import MAX_ITEMS
from tensorgate.tensors.datatypes import DATATYPES
from tensorgate.tensors.limits import MAX_RANK

Schema = dict[str, Any]

TABLES: dict[str, Schema] = {
    "text/csv": {"type": "string"},
    "application/vnd.apache.parquet": {"type": "string", "format": "binary"},
}
"""A table's schema in each media type other than JSON."""

_TEXT: Schema = {"type": "string"}
_FLAG: Schema = {"type": "boolean"}
_COUNT: Schema = {"type": "integer", "minimum": 0}
_DATATYPE: Schema = {"type": "string", "enum": list(DATATYPES)}


def ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _list(items: Schema, **more: object) -> Schema:
    return {"type": "array", "items": items, **more}


def _map(values: Schema) -> Schema:
    return {"type": "object", "additionalProperties": values}


def _object(required: dict[str, Schema], optional: dict[str, Schema] | None = None) -> Schema:
    schema: Schema = {"type": "object", "properties": required | (optional or {})}
    return schema | {"required": list(required)} if required else schema


def _about(schema: Schema, description: str) -> Schema:
    return {**schema, "description": description}


_SHAPE = _list(_COUNT, maxItems=MAX_RANK)
_BINARY_SIZE = _object(
    {}, {"binary_data_size": _about(_COUNT, "The length of this tensor's part after the JSON.")}
)
_TENSOR_OR_NAMED = {"anyOf": [ref("Values"), _map(ref("Values"))]}
_SIGNATURE_NAME = _about(_TEXT, "Absent or empty means serving_default.")
_CONFIG_TENSOR = _object({"name": _TEXT, "data_type": _TEXT, "dims": _list({"type": "integer"})})
_TF_TENSOR = _object(
    {
        "dtype": _TEXT,
        "tensor_shape": _object(
            {"dim": _list(_object({"size": _TEXT, "name": _TEXT})), "unknown_rank": _FLAG}
        ),
    },
    {"name": _TEXT},
)
_NUMBER: Schema = {"type": "number"}
_POSITIVE: Schema = {"type": "integer", "minimum": 1}
_TEXT_OR_NULL: Schema = {"type": ["string", "null"]}
_TEXTS = {"anyOf": [_TEXT, _list(_TEXT, minItems=1, maxItems=MAX_ITEMS)]}
_MODEL = {"model": _about(_TEXT, "May be left out if only one model answers this route.")}
_GENERATION = _MODEL | {
    "max_tokens": _POSITIVE,
    "max_completion_tokens": _POSITIVE,
    "temperature": _NUMBER | {"minimum": 0, "maximum": 2},
    "top_p": _NUMBER | {"minimum": 0, "maximum": 1},
    "seed": {"type": "integer"},
    "stop": _TEXTS,
    "stream": _FLAG,
    "stream_options": _object({}, {"include_usage": _FLAG}),
}
_MESSAGE = _object(
    {
        "role": {"enum": ["system", "developer", "user", "assistant"]},
        "content": {"anyOf": [_TEXT, _list(_object({"type": {"const": "text"}, "text": _TEXT}))]},
    }
)
_DOCUMENT = _object({"text": _TEXT})
_USAGE = _object({"total_tokens": _COUNT}, {"prompt_tokens": _COUNT, "completion_tokens": _COUNT})
_EMBEDDING = _object(
    {"object": _TEXT, "index": _COUNT, "embedding": {"anyOf": [_list(_NUMBER), _TEXT]}}
)
_RANKED = _object({"index": _COUNT, "relevance_score": _NUMBER}, {"document": _DOCUMENT})
_CHOICE = _object({"index": _COUNT, "finish_reason": _TEXT}, {"message": _MESSAGE, "text": _TEXT})
_OPENAI_MODELS = {"object": _TEXT, "data": _list(ref("OpenAiModel"))}
_OPENAI_ERROR = {"message": _TEXT, "type": _TEXT, "param": _TEXT_OR_NULL, "code": _TEXT_OR_NULL}

SCHEMAS: dict[str, Schema] = {
    "Error": _object({"error": _TEXT}),
    "Live": _object({"live": _FLAG}),
    "Ready": _object({"ready": _FLAG}, {"name": _TEXT}),
    "Base64": {**_object({"b64": _TEXT}), "additionalProperties": False},
    "Values": _about(
        {"anyOf": [{"type": ["number", "boolean", "string"]}, ref("Base64"), _list(ref("Values"))]},
        "One element, or nested lists of them. Floats may also be the bare tokens NaN, Infinity "
        "and -Infinity.",
    ),
    "ServerMetadata": _object({"name": _TEXT, "version": _TEXT, "extensions": _list(_TEXT)}),
    "TensorMetadata": _object(
        {
            "name": _TEXT,
            "datatype": _DATATYPE,
            "shape": _about(_list({"type": "integer", "minimum": -1}), "-1 is any size."),
        }
    ),
    "ModelMetadata": _object(
        {
            "name": _TEXT,
            "versions": _list(_TEXT),
            "platform": _TEXT,
            "inputs": _list(ref("TensorMetadata")),
            "outputs": _list(ref("TensorMetadata")),
        },
        {"parameters": _object({}, {"classes": _list(ref("Values")), "device": _TEXT})},
    ),
    "Tensor": _object(
        {"name": _TEXT, "datatype": _DATATYPE, "shape": _SHAPE},
        {"data": ref("Values"), "parameters": _BINARY_SIZE},
    ),
    "InferRequest": _object(
        {"inputs": _list(ref("Tensor"))},
        {
            "id": _about(_TEXT, "Echoed in the reply."),
            "outputs": _about(
                _list(
                    _object(
                        {"name": _TEXT},
                        {
                            "parameters": _object(
                                {}, {"binary_data": _FLAG, "classification": _COUNT}
                            )
                        },
                    )
                ),
                "Absent or empty means all.",
            ),
            "parameters": _about(
                _object(
                    {},
                    {
                        "binary_data_output": _FLAG,
                        "timeout": _about(_COUNT, "Microseconds."),
                        "signature_name": _SIGNATURE_NAME,
                    },
                ),
                "Other members go to the model.",
            ),
        },
    ),
    "InferReply": _object(
        {"model_name": _TEXT, "model_version": _TEXT, "outputs": _list(ref("Tensor"))},
        {"id": _TEXT},
    ),
    "RegisterRequest": _object({"key": _TEXT, "byte_size": _COUNT}, {"offset": _COUNT}),
    "Regions": _list(
        _object({"name": _TEXT, "key": _TEXT, "offset": _COUNT, "byte_size": _COUNT}, {})
    ),
    "IndexRequest": _object({}, {"ready": _about(_FLAG, "List only versions that are serving.")}),
    "Index": _list(
        _object(
            {"name": _TEXT},
            {
                "version": _TEXT,
                "state": {"enum": ["LOADING", "READY", "UNLOADING", "UNAVAILABLE"]},
                "reason": _TEXT,
            },
        )
    ),
    "GenerateRequest": _about(
        _object({}, {"id": _TEXT, "parameters": {"type": "object"}}),
        "A member that names an input is its data; any other is a parameter.",
    ),
    "GenerateReply": _about(
        _object({"model_name": _TEXT, "model_version": _TEXT}, {"id": _TEXT}),
        "And a member for each output: a flat list, or the value if there is just one.",
    ),
    "GenerateEvent": _object({"data": _about(_TEXT, "A GenerateReply or an Error, as JSON.")}),
    "TritonConfig": _object(
        {
            "name": _TEXT,
            "max_batch_size": _COUNT,
            "input": _list(_CONFIG_TENSOR),
            "output": _list(_CONFIG_TENSOR),
        }
    ),
    "Statistics": _object(
        {
            "model_stats": _list(
                _object(
                    {
                        "name": _TEXT,
                        "version": _TEXT,
                        "last_inference": _COUNT,
                        "inference_count": _COUNT,
                        "execution_count": _COUNT,
                        "inference_stats": _map(_object({"count": _COUNT, "ns": _COUNT})),
                        "batch_stats": _list(_object({"batch_size": _COUNT})),
                    }
                )
            )
        }
    ),
    "ModelList": _object({"models": _list(_TEXT)}, _OPENAI_MODELS),
    "PredictRequest": {
        "oneOf": [
            _object(
                {"instances": _list(_TENSOR_OR_NAMED, minItems=1)},
                {"signature_name": _SIGNATURE_NAME},
            )
            | {"title": "Rows"},
            _object({"inputs": _TENSOR_OR_NAMED}, {"signature_name": _SIGNATURE_NAME})
            | {"title": "Columns"},
        ]
    },
    "PredictReply": {
        "oneOf": [
            _object({"predictions": _list(_TENSOR_OR_NAMED)}) | {"title": "Rows"},
            _object({"outputs": _TENSOR_OR_NAMED}) | {"title": "Columns"},
        ]
    },
    "ExamplesRequest": _object(
        {"examples": _list(_map(ref("Values")), minItems=1)},
        {"context": _map(ref("Values")), "signature_name": _SIGNATURE_NAME},
    ),
    "ExamplesReply": _object({"results": _list(ref("Values"))}),
    "OpenAiError": _object({"error": _object(_OPENAI_ERROR)}),
    "OpenAiModel": _object({"id": _TEXT, "object": _TEXT, "created": _COUNT, "owned_by": _TEXT}),
    "OpenAiModels": _object(_OPENAI_MODELS),
    "EmbeddingsRequest": _object(
        {"input": _TEXTS},
        _MODEL
        | {
            "encoding_format": {"enum": ["float", "base64"]},
            "dimensions": _POSITIVE,
            "prompt_name": _TEXT,
        },
    ),
    "EmbeddingsReply": _object(
        {"object": _TEXT, "data": _list(_EMBEDDING), "model": _TEXT, "usage": _USAGE}
    ),
    "RerankRequest": _object(
        {"query": _TEXT, "documents": _list({"anyOf": [_TEXT, _DOCUMENT]}, minItems=1)},
        _MODEL | {"top_n": _POSITIVE, "return_documents": _FLAG},
    ),
    "RerankReply": _object({"model": _TEXT, "results": _list(_RANKED), "usage": _USAGE}),
    "ChatRequest": _object({"messages": _list(_MESSAGE, minItems=1)}, _GENERATION),
    "CompletionRequest": _object({"prompt": _TEXT}, _GENERATION),
    "Completion": _object(
        {"id": _TEXT, "object": _TEXT, "created": _COUNT, "model": _TEXT}
        | {"choices": _list(_CHOICE), "usage": _USAGE}
    ),
    "ModelStatus": _object(
        {
            "model_version_status": _list(
                _object(
                    {
                        "version": _TEXT,
                        "state": {"enum": ["LOADING", "AVAILABLE", "UNLOADING", "END"]},
                        "status": _object({"error_code": _TEXT, "error_message": _TEXT}),
                    }
                )
            )
        },
        {"name": _TEXT, "ready": _FLAG},
    ),
    "SignatureMetadata": _object(
        {
            "model_spec": _object({"name": _TEXT, "signature_name": _TEXT, "version": _TEXT}),
            "metadata": _object(
                {
                    "signature_def": _object(
                        {
                            "signature_def": _map(
                                _object(
                                    {
                                        "inputs": _map(_TF_TENSOR),
                                        "outputs": _map(_TF_TENSOR),
                                        "method_name": _TEXT,
                                    }
                                )
                            )
                        }
                    )
                },
                {"classes": _list(ref("Values"))},
            ),
        }
    ),
}
