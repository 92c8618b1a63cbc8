"""A vision-language model's processor, and the images that a group's messages refer to. It imports no torch."""

import functools
import hashlib
import re
import threading
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from huggingface_hub.errors import StrictDataclassError
from PIL import Image

from rljob.core.episode import IMAGE_DIGESTS, IMAGE_MARK, Message
from rljob.core.images import Size, decoded, image_size, read_image
from rljob.core.pictures import Picture, placed_in
from rljob.errors import UserError
from rljob.models.families import SHOW_IMAGES
from rljob.models.resolve import load_config, model_folder
from rljob_api.model import Model

if TYPE_CHECKING:
    from torch import Tensor

_GRID = "image_grid_thw"  # the processor's output, where a model has M-RoPE: frames, rows and columns of patches


class _Expansion(NamedTuple):
    """What the processor makes of an image of some size."""

    tokens: list[int]  # its placeholders, with the marks that some models put around its tiles
    grid: tuple[int, int] | None


class Images:
    """A model's image processor, with `imageProcessorArgs`."""

    def __init__(self, model: Model) -> None:
        from transformers import AutoProcessor

        folder = model_folder(model, weights=False)
        try:
            self._processor = AutoProcessor.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
            self.mark = str(self._processor.image_token)  # what a chat template writes for an image
        except (OSError, ValueError, ImportError, AttributeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise UserError(f"model.name: cannot load the image processor of {model.name!r}: {cause}") from None
        tokenizer = self._processor.tokenizer
        self.mark_id: int = tokenizer.convert_tokens_to_ids(self.mark)
        self.placeholder_id: int = load_config(model).image_token_id
        self.placeholder: str = tokenizer.convert_ids_to_tokens(self.placeholder_id)
        self.chat_template: str | None = self._processor.chat_template
        self.length = functools.lru_cache(65536)(self._length)
        self._expansion = functools.lru_cache(4096)(self._expand)
        # The first call also sets up the tokenizer, which threads must not do at once.
        sample = self._override(model.image_processor_args)
        self._frame = self.mark
        if self.mark != self.placeholder:
            self._frame = re.sub(f"(?:{re.escape(self.placeholder)})+", self.placeholder, tokenizer.decode(sample))

    def framed(self, text: str) -> str:
        """A rendered conversation with one placeholder for each image.

        Gemma's processor puts line breaks around an image, which the tokenizer joins with those of the text.
        """
        return text.replace(self.mark, self._frame)

    def tokens(self, size: Size) -> list[int]:
        """All that replaces an image's one placeholder."""
        return self._expansion(size).tokens

    def picture(self, file: bytes) -> Picture:
        """Raises UserError unless the model can be shown the file. Only its header is decoded."""
        tokens, grid = self._expansion(image_size(file))
        return Picture(file, tokens.count(self.placeholder_id), grid)

    def inputs(self, file: bytes) -> dict[str, "Tensor"]:
        """What the vision tower takes."""
        return self._process(decoded(file))[1]

    def _expand(self, size: Size) -> _Expansion:
        tokens, inputs = self._process(Image.new("RGB", size))
        if self.mark != self.placeholder:  # the rest is in the frame
            tokens = [token for token in tokens if token == self.placeholder_id]
        if _GRID not in inputs:
            return _Expansion(tokens, None)
        rows, columns = (inputs[_GRID][0, 1:] // self._processor.image_processor.merge_size).tolist()
        return _Expansion(tokens, (rows, columns))

    def _length(self, size: Size) -> int:
        """How many `tokens` there are, by arithmetic alone, because the preflight asks for every image."""
        try:
            return self._processor._get_num_multimodal_tokens(image_sizes=[size[::-1]]).num_image_tokens[0]
        except ValueError as error:
            raise UserError(f"the image processor refuses an image of {size[0]} by {size[1]}: {error}") from None

    def _process(self, image: Image.Image) -> tuple[list[int], dict[str, "Tensor"]]:
        try:
            output = self._processor(images=[[image]], text=[self.mark], add_special_tokens=False, return_tensors="pt")
        except Exception as error:  # a wrong setting or an odd shape shows only in use, and in any way
            raise UserError(f"the image processor failed: {' '.join(str(error).split())[:300]}") from None
        inputs = {name: each for name, each in output.items() if "pixel" in name or name == _GRID}
        return output["input_ids"][0].tolist(), inputs

    def _override(self, values: dict[str, Any]) -> list[int]:
        """Applies the job's settings. Returns the tokens of an image under them."""
        own = self._processor.image_processor
        settings = own.to_dict()
        if values.get("do_pan_and_scan"):
            raise UserError(
                "model.imageProcessorArgs.do_pan_and_scan is set, but an image cannot be shown as several. "
                "Remove it, and give the crops as images of their own."
            )
        if unknown := [name for name in values if name not in settings]:
            raise UserError(
                f"model.imageProcessorArgs.{unknown[0]} is not a setting of this model's image processor. "
                f"It has {', '.join(sorted(settings))}."
            )
        try:
            self._processor.image_processor = type(own).from_dict(settings | values)
            return self._process(Image.new("RGB", (64, 48)))[0]
        except (UserError, ValueError, TypeError, StrictDataclassError) as error:
            raise UserError(f"model.imageProcessorArgs: {' '.join(str(error).split())[:300]}") from None


class Album:
    """The images of one group, from its row, its tools or its agents. Equal files are one image.

    Messages stay text. They have `IMAGE_MARK` for each image, and name those in `IMAGE_DIGESTS`.
    Adding an image may take a while, and any thread may do it.
    """

    def __init__(self, processor: Images | None) -> None:
        """A model that reads only text has no processor."""
        self.pictures: dict[int, Picture] = {}
        self._processor = processor
        self._tokens: dict[str, list[int]] = {}  # by digest, with the image's own id for its placeholders
        self._adding = threading.Lock()

    def add(self, images: Iterable[bytes | str]) -> list[str]:
        """Takes files, or their paths or URLs, and returns their digests. UserError if one cannot be shown."""
        return [self._add(read_image(image)) for image in images]

    def content(self, parts: Sequence[str | bytes]) -> Message:
        """The fields of a message that consists of these texts and image files."""
        digests = self.add(part for part in parts if isinstance(part, bytes))
        runs = [""]
        for part in parts:
            if isinstance(part, bytes):
                runs.append("")
            else:
                runs[-1] += part
        if not digests:
            return {"content": runs[0]}
        return {"content": IMAGE_MARK.join(run.replace(IMAGE_MARK, "[image]") for run in runs), IMAGE_DIGESTS: digests}

    def tokens_in(self, messages: Iterable[Message]) -> list[list[int]]:
        """The tokens of each of the messages' images."""
        return [self._tokens[digest] for message in messages for digest in message.get(IMAGE_DIGESTS, ())]

    def for_engine(self, tokens: list[int]) -> tuple[list[int], tuple[Picture, ...]]:
        """The tokens with the model's own placeholder, and the images that they show."""
        if not self._processor or not self.pictures:
            return tokens, ()
        ids = np.array(tokens)
        shown = tuple(each.picture for each in placed_in(ids, self.pictures))
        return np.where(ids < 0, self._processor.placeholder_id, ids).tolist(), shown

    def _add(self, file: bytes) -> str:
        if not self._processor:
            raise UserError(f"there is an image, but the model is read as a text model. {SHOW_IMAGES}")
        digest = f"sha256:{hashlib.sha256(file).hexdigest()}"
        with self._adding:
            if digest not in self._tokens:
                id = -1 - len(self.pictures)
                self.pictures[id] = self._processor.picture(file)
                tokens = self._processor.tokens(image_size(file))
                self._tokens[digest] = [id if token == self._processor.placeholder_id else token for token in tokens]
        return digest


def with_row_images(messages: list[Message], digests: list[str]) -> list[Message]:
    """A prompt with its row's images: at the marks that name none yet, or else opening the user's first message."""
    if not digests:
        return messages
    counts = [0 if IMAGE_DIGESTS in message else message["content"].count(IMAGE_MARK) for message in messages]
    first = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    if not any(counts) and first is not None:
        own = messages[first]
        fields = {"content": IMAGE_MARK * len(digests) + own["content"]}
        fields[IMAGE_DIGESTS] = [*digests, *own.get(IMAGE_DIGESTS, ())]
        return [*messages[:first], own | fields, *messages[first + 1 :]]
    if sum(counts) != len(digests):
        raise UserError(f"the prompt has {sum(counts)} of {IMAGE_MARK}, but the row has {len(digests)} images")
    waiting = iter(digests)
    return [
        message | {IMAGE_DIGESTS: list(islice(waiting, count))} if count else message
        for message, count in zip(messages, counts, strict=True)
    ]
