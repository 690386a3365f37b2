"""Text generation with transformers: one request at a time, sent piece by piece."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jinja2
import numpy as np
import torch
import transformers

from tensorgate.contract import Request, Signature, Tensors
from tensorgate.errors import InvalidInput, LoadFailure
from tensorgate.runtimes.server_client import Services
from tensorgate.runtimes.text import signatures
from tensorgate.runtimes.text.folder import warn
from tensorgate.runtimes.text.pretrained import Pretrained
from tensorgate.runtimes.text.rows import bad_parameter, decoded, refuse_other_parameters
from tensorgate.runtimes.text.tokens import MOST_CHARACTERS_A_TOKEN
from tensorgate.tensors.datatypes import object_array
from tensorgate.util.text import quote

_USUAL_MAX_TOKENS = 256
_MOST_STOPS = 16
_CONTEXT_TOKENS = 8  # How a token is spelled may depend on those before it.
_GREEDY_BELOW = 1e-4  # Dividing by a lower temperature overflows.


def _is_stop(value: Any) -> bool:
    stops = value if isinstance(value, list) else [value]
    return len(stops) <= _MOST_STOPS and all(isinstance(stop, str) and stop for stop in stops)


_PARAMETERS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "max_tokens": ("a whole number from 1", lambda x: type(x) is int and x >= 1),
    "temperature": ("a number from 0 to 2", lambda x: type(x) in (int, float) and 0 <= x <= 2),
    "top_p": ("a number from 0 to 1", lambda x: type(x) in (int, float) and 0 <= x <= 1),
    "stop": (f"a string, or a list of up to {_MOST_STOPS}, and none empty", _is_stop),
    "seed": ("a whole number of 64 bits", lambda x: type(x) is int and -(2**63) <= x < 2**64),
}


class Generation:
    """Continues a prompt, or answers a chat if the model has a chat template."""

    def __init__(self, files: Pretrained) -> None:
        source = files.folder.source
        if not source.server.may_block:
            raise LoadFailure(f'{files.path}: generation would block the server; use "thread"')
        self._server = source.server
        self._has_encoder = bool(files.folder.config.get("is_encoder_decoder"))
        auto_class = "AutoModelForSeq2SeqLM" if self._has_encoder else "AutoModelForCausalLM"
        self._model = files.model(getattr(transformers, auto_class))
        self._tokenizer = files.tokenizer()
        self._max_length = files.folder.max_length(self._tokenizer.model_max_length)
        config = self._model.generation_config
        if (config.num_beams or 1) > 1:
            warn(source, f"its config asks for {config.num_beams} beams, but a stream has only one")
        self._usual_max_tokens = config.max_new_tokens or _USUAL_MAX_TOKENS
        # The library warns at each call that overrides these.
        config.num_beams = config.num_return_sequences = 1
        config.max_length = config.max_new_tokens = None
        ends = config.eos_token_id
        self._end_ids = ends if isinstance(ends, list) else [ends]
        if config.pad_token_id is None:
            config.pad_token_id = self._end_ids[0]

        inputs = signatures.COMPLETION.inputs
        example: dict[str, Any] = {"prompt": [b"Once upon a time"]}
        outputs = (*signatures.COMPLETION.outputs, *signatures.GENERATION_ENDING)
        if self._tokenizer.chat_template:
            inputs = tuple(replace(x, optional=True) for x in (*inputs, *signatures.CHAT.inputs))
            example = {"messages": [[b"user", b"What is the capital of France?"]]}
        signature = Signature.of(inputs, outputs)
        self.signature = replace(signature, example=example, checks_parameters=True)

    def run(self, request: Request) -> Tensors:
        parameters = request.parameters
        refuse_other_parameters(request, _PARAMETERS)
        for name, (expected, is_valid) in _PARAMETERS.items():
            if name in parameters and not is_valid(parameters[name]):
                raise bad_parameter(name, expected, parameters[name])
        prompt = self._prompt(request.inputs)
        room = self._max_length - (0 if self._has_encoder else len(prompt))
        stops = parameters.get("stop", [])
        answer = _Answer(
            self._tokenizer,
            [] if self._has_encoder else prompt[-_CONTEXT_TOKENS:],
            [stops] if isinstance(stops, str) else stops,
        )

        def after_token(ids: Any, scores: Any, **_: Any) -> Any:
            token = int(ids[0, -1])
            if piece := answer.add(token, token in self._end_ids):
                is_wanted = self._send(request, {"text": _text(piece)}, is_last=False)
            else:
                is_wanted = not request.call_id or not self._server.ask(
                    Services.is_cancelled, request.call_id
                )
            return torch.tensor([answer.has_stopped or not is_wanted], device=ids.device)

        ids = torch.tensor([prompt], device=self._model.device)
        seed = parameters.get("seed")
        with contextlib.nullcontext() if seed is None else _OwnRandomness(seed, ids.device):
            self._model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=min(room, parameters.get("max_tokens", self._usual_max_tokens)),
                stopping_criteria=transformers.StoppingCriteriaList([after_token]),
                **_sampling(parameters),
            )
        ending = {
            "text": _text(answer.rest()),
            "finish_reason": _text("stop" if answer.has_stopped else "length"),
            "prompt_tokens": np.array([len(prompt)], np.int32),
            "completion_tokens": np.array([answer.tokens], np.int32),
        }
        self._send(request, ending, is_last=True)
        return {}

    def _send(self, request: Request, outputs: Tensors, is_last: bool) -> bool:
        """False once the caller has left."""
        wanted = {name: array for name, array in outputs.items() if name in request.outputs}
        responses: list[Any] = [wanted] if wanted else []
        return self._server.ask(Services.respond, request.call_id, responses, is_last)

    def _prompt(self, inputs: Tensors) -> list[int]:
        if len(inputs) != 1:
            came = "both" if inputs else "neither"
            raise InvalidInput(f"expected one of the inputs 'prompt' and 'messages', got {came}")
        ((name, array),) = inputs.items()
        where = f"input {quote(name)}"
        texts = [decoded(element, where) for element in array.flat]
        most = self._max_length - (0 if self._has_encoder else 1)
        text = self._chat(texts, most) if name == "messages" else texts[0]
        # A growing part is read, so that a text far past the length is refused quickly.
        size = most
        while True:
            size *= 8
            ids: list[int] = self._tokenizer(
                text[:size], add_special_tokens=name == "prompt", verbose=False
            )["input_ids"]
            if size >= len(text) or len(ids) > 2 * most or size >= most * MOST_CHARACTERS_A_TOKEN:
                break
        if size < len(text) or len(ids) > most:
            length = f"{len(text)} characters" if size < len(text) else str(len(ids))
            raise InvalidInput(f"{where}: expected at most {most} tokens, got {length}")
        if not ids:
            raise InvalidInput(f"{where}: expected text, got nothing that makes a token")
        return ids

    def _chat(self, texts: Sequence[str], most: int) -> str:
        pairs = zip(texts[::2], texts[1::2], strict=True)
        messages = [{"role": role, "content": content} for role, content in pairs]
        if not 0 < len(messages) <= most:
            raise InvalidInput(f"input 'messages': expected 1 to {most} rows, got {len(messages)}")
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except jinja2.TemplateError as error:
            cause = quote(str(error))
            raise InvalidInput(
                f"input 'messages': the chat template refused them: {cause}"
            ) from None
        return text


class _Answer:
    """Turns tokens into pieces of text. It holds back what may yet become a stop or a character."""

    def __init__(self, tokenizer: Any, context: list[int], stops: Sequence[str]) -> None:
        self.tokens = 0
        self.has_stopped = False
        self._tokenizer, self._ids, self._stops = tokenizer, list(context), stops
        self._start = len(self._decode())
        self._text, self._sent = "", 0

    def _decode(self) -> str:
        text: str = self._tokenizer.decode(
            self._ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text

    def add(self, token: int, is_end: bool) -> str:
        """The text that can now be sent."""
        if self.has_stopped:
            return ""
        self.tokens += 1
        if not is_end:
            self._ids.append(token)
        text = self._decode()[self._start :]
        found = [text.index(stop) for stop in self._stops if stop in text]
        self.has_stopped = is_end or bool(found)
        self._text = text[: min(found, default=None)]
        whole = self._text.rstrip("\ufffd")
        end = self._sent
        while end < len(whole) and not any(stop.startswith(whole[end:]) for stop in self._stops):
            end += 1
        piece, self._sent = whole[self._sent : end], end
        return piece

    def rest(self) -> str:
        return self._text[self._sent :]


class _OwnRandomness(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Samples from a generator of its own, as models on other threads draw from the global one."""

    def __init__(self, seed: int, device: Any) -> None:
        super().__init__()
        self._generator = torch.Generator(device).manual_seed(seed)

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        own = {"generator": self._generator} if function is torch.multinomial else {}
        return function(*arguments, **(named or {}) | own)


def _sampling(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """What is not given comes from the folder's generation_config.json."""
    given = {x: float(parameters[x]) for x in ("temperature", "top_p") if x in parameters}
    if given.get("temperature", 1) < _GREEDY_BELOW:
        return {"do_sample": False}
    return given | {"do_sample": True} if given else {}


def _text(text: str) -> Any:
    return object_array([text.encode()])
