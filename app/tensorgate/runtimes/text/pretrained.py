"""Loads a folder with transformers or sentence-transformers."""

from collections.abc import Mapping, Sequence
from typing import Any

import huggingface_hub.constants
import torch
import transformers

from tensorgate.errors import LoadFailure
from tensorgate.runtimes.frameworks.devices import wanted_gpu
from tensorgate.runtimes.pytorch.loading import device_for
from tensorgate.runtimes.text import files
from tensorgate.runtimes.text.folder import Folder
from tensorgate.runtimes.text.rows import Row
from tensorgate.runtimes.text.tokens import Fitter, padded
from tensorgate.util.text import listing

_TRUST = "if you trust its authors, add --trust-hub-code"


class Pretrained:
    """A folder that may be loaded, with the device and the arguments to load it with."""

    def __init__(self, folder: Folder) -> None:
        self.folder, source = folder, folder.source
        self._refuse_danger()
        huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
        transformers.logging.disable_progress_bar()
        torch.set_num_threads(source.threads)
        self.device = device_for(wanted_gpu(source))
        self.path = str(folder.path)
        # Trusted code may lie in another repository.
        self.trust = {
            "trust_remote_code": source.trusts_hub_code,
            "local_files_only": not source.trusts_hub_code,
        }
        self.weights = {"use_safetensors": source.file.name in files.SAFE_WEIGHTS}

    def _refuse_danger(self) -> None:
        folder, source = self.folder, self.folder.source
        found = (*folder.path.glob("*"), *folder.path.glob("*/*"))
        paths = [str(path.relative_to(folder.path)) for path in found]
        pickles = files.pickles_among(files.used_among(paths, source.file.name, with_code=False))
        if pickles and source.refuses_pickles:
            raise LoadFailure(
                f"{folder.path / pickles[0]} is a pickle, and refuse_pickles is set; load the "
                "model and save it again, which writes model.safetensors"
            )
        if source.trusts_hub_code:
            return
        is_known = folder.config.get("model_type") in transformers.CONFIG_MAPPING
        modules = [module["type"] for module in folder.modules]
        # With a known type, the library would run its own class in place of the folder's.
        if folder.config.get("auto_map") and not is_known:
            raise LoadFailure(f"{folder.path} needs code of its own to load; {_TRUST}")
        if own := [name for name in modules if not name.startswith("sentence_transformers.")]:
            raise LoadFailure(f"{folder.path} needs the code of {listing(own)}; {_TRUST}")
        # A name with a slash is a repository, from which the library would fetch a kernel.
        if any("_implementation" in x and "/" in str(y) for x, y in folder.config.items()):
            raise LoadFailure(f"{folder.path} needs a kernel from the hub; {_TRUST}")

    def model(self, auto_class: Any) -> Any:
        model, report = auto_class.from_pretrained(
            self.path, output_loading_info=True, **self.trust, **self.weights
        )
        if missing := sorted(report["missing_keys"]):  # The library has filled them at random.
            raise LoadFailure(
                f"{self.path} has no weights for {listing(missing)}, so it was not trained as a "
                f"{type(model).__name__}"
            )
        return model.to(self.device).eval()

    def tokenizer(self) -> Any:
        return self.checked(transformers.AutoTokenizer.from_pretrained(self.path, **self.trust))

    def checked(self, tokenizer: Any) -> Any:
        """With no files, the library makes a tokenizer that knows only its special tokens."""
        if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
            raise LoadFailure(f"{self.path}: its tokenizer is not one of transformers'")
        if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
            raise LoadFailure(f"{self.path} has no vocabulary; save the tokenizer there too")
        return tokenizer

    def fitter(self, tokenizer: Any, strategy: str = "longest_first") -> Fitter:
        """`strategy` says which text of a pair is cut."""
        tokenizer.model_max_length = self.folder.max_length(tokenizer.model_max_length)

        def encode(texts: Sequence[str], length: int | None) -> Mapping[str, Any]:
            cut = strategy if length else False
            features: Mapping[str, Any] = tokenizer(
                *texts, truncation=cut, max_length=length, verbose=False
            )
            return features

        return Fitter(self.folder, encode, tokenizer.model_max_length)

    def call(self, model: Any, rows: Sequence[Row]) -> Any:
        arrays = padded(rows, getattr(model.config, "pad_token_id", None) or 0)
        return model(**{name: torch.from_numpy(x).to(self.device) for name, x in arrays.items()})


def as_array(tensor: Any) -> Any:
    return tensor.float().cpu().numpy()
