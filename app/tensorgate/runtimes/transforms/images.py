"""Gives the inputs under `[images]` a BYTES variant, and decodes what comes in it."""

from dataclasses import replace

from tensorgate.contract import Description, Request
from tensorgate.errors import ConfigError, InvalidInput, LoadFailure
from tensorgate.runtimes.base import ModelSource
from tensorgate.runtimes.transforms.image_recipe import Recipe, recipe_for
from tensorgate.tensors.spec import fits, shape_mismatch
from tensorgate.util.text import if_missing, quote, unknown


class ImageInputs:
    """The `[images]` tables of one model, applied to its description and its requests."""

    def __init__(self, source: ModelSource, description: Description) -> None:
        if advice := if_missing("PIL", "image", "Pillow"):
            raise LoadFailure(f"{source.file}: [images] {advice}")
        from tensorgate.runtimes.transforms.image_decoding import decode_images

        self._decode = decode_images
        self._recipes: dict[str, dict[str, Recipe]] = {key: {} for key in description.signatures}
        for name in source.config.images:
            try:
                self._add(name, source, description)
            except ConfigError as error:
                raise LoadFailure(f"{source.file}: [images.{name}]: {error}") from None
        signatures = {}
        for key, signature in description.signatures.items():
            variants = {name: [recipe.encoded] for name, recipe in self._recipes[key].items()}
            signatures[key] = replace(signature, variants={**signature.variants, **variants})
        self.description = replace(description, signatures=signatures)

    def _add(self, name: str, source: ModelSource, description: Description) -> None:
        signatures = description.signatures
        known = dict.fromkeys(name for x in signatures.values() for name in x.inputs)
        if name not in known:
            raise ConfigError(unknown("input", name, known))
        for key, signature in signatures.items():
            if name in signature.inputs:
                recipe = recipe_for(signature.inputs[name], source.config.images[name])
                if description.batching.max_rows and "N" not in recipe.layout:
                    raise ConfigError(f"max_batch_size needs rows, and {recipe.layout} has no N")
                self._recipes[key][name] = recipe

    def are_in(self, request: Request) -> bool:
        return bool(self._encoded(request))

    def _encoded(self, request: Request) -> dict[str, Recipe]:
        return {
            name: recipe
            for name, recipe in self._recipes[request.signature].items()
            if name in request.inputs and request.inputs[name].dtype.kind == "O"
        }

    def decoded(self, request: Request) -> Request:
        inputs = dict(request.inputs)
        for name, recipe in self._encoded(request).items():
            # Some models' own shapes are only advice, so no dialect has held the request to this.
            if not fits(shape := inputs[name].shape, recipe.encoded.shape):
                raise InvalidInput(
                    f"input {quote(name)}: {shape_mismatch(shape, recipe.encoded.shape)}"
                )
            inputs[name] = self._decode(inputs[name], recipe, request.deadline)
        return replace(request, inputs=inputs)
