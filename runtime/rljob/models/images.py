"""A vision-language model's processor: the tokens that stand for an image, and the tensors that its encoder takes."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from huggingface_hub.errors import StrictDataclassError
from PIL import Image

from rljob.core.images import Size, decoded
from rljob.errors import UserError
from rljob.models.resolve import model_folder
from rljob_api.model import Model

if TYPE_CHECKING:
    from torch import Tensor


class Images:
    """A model's image processor, with `imageProcessorArgs`."""

    def __init__(self, model: Model) -> None:
        from transformers import AutoProcessor

        folder = model_folder(model, weights=False)
        try:
            self._processor = AutoProcessor.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
            self.placeholder: str = str(self._processor.image_token)
        except (OSError, ValueError, ImportError, AttributeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise UserError(f"model.name: cannot load the image processor of {model.name!r}: {cause}") from None
        self.placeholder_id: int = self._processor.tokenizer.convert_tokens_to_ids(self.placeholder)
        self.chat_template: str | None = self._processor.chat_template
        self.tokens = functools.lru_cache(4096)(self._tokens)
        self.length = functools.lru_cache(65536)(self._length)
        self._override(model.image_processor_args)

    def inputs(self, images: Sequence[bytes]) -> dict[str, "Tensor"]:
        """What `image_features` takes, for the images of one prompt."""
        return self._process([decoded(image) for image in images])[1]

    def _tokens(self, size: Size) -> list[int]:
        """All that replaces an image's one placeholder, with the marks that some models put around its tiles."""
        return self._process([Image.new("RGB", size)])[0]

    def _length(self, size: Size) -> int:
        """How many those are, by arithmetic alone, because the preflight asks for every image."""
        return self._processor._get_num_multimodal_tokens(image_sizes=[size[::-1]]).num_image_tokens[0]

    def _process(self, images: list[Image.Image]) -> tuple[list[int], dict[str, "Tensor"]]:
        text = self.placeholder * len(images)
        try:
            output = self._processor(images=[images], text=[text], add_special_tokens=False, return_tensors="pt")
        except Exception as error:  # a wrong setting or an odd shape shows only in use, and in any way
            raise UserError(f"the image processor failed: {' '.join(str(error).split())[:300]}") from None
        return output["input_ids"][0].tolist(), {name: each for name, each in output.items() if "pixel" in name}

    def _override(self, values: dict[str, Any]) -> None:
        own = self._processor.image_processor
        settings = own.to_dict()
        if unknown := [name for name in values if name not in settings]:
            raise UserError(
                f"model.imageProcessorArgs.{unknown[0]} is not a setting of this model's image processor. "
                f"It has {', '.join(sorted(settings))}."
            )
        try:
            self._processor.image_processor = type(own).from_dict(settings | values)
            self.tokens((64, 48))  # the first call also sets up the tokenizer, which threads must not do at once
        except (UserError, ValueError, TypeError, StrictDataclassError) as error:
            raise UserError(f"model.imageProcessorArgs: {' '.join(str(error).split())[:300]}") from None


def image_features(lm: Any, inputs: dict[str, "Tensor"]) -> "Tensor":
    """One vector for each placeholder, [placeholders, hidden]."""
    import torch

    placed = {
        name: tensor.to(lm.device, lm.dtype if tensor.is_floating_point() else tensor.dtype)
        for name, tensor in inputs.items()
    }
    return torch.cat(list(lm.get_image_features(**placed, return_dict=True).pooler_output))
