"""Images in the transformers engine: their features, and what the pass over a prompt takes for them."""

import weakref
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rljob.core.pictures import Picture, Placed, mrope_positions
from rljob.models.families import family_of
from rljob.models.images import Images
from rljob.models.vision import ImageFeatures, image_features, take_deepstack


class Tower:
    """Encodes images, and keeps their features for as long as their groups last. Use it on the model's thread."""

    def __init__(self, model: Any, processor: Images) -> None:
        self.model = model
        self.processor = processor
        self._features: weakref.WeakKeyDictionary[Picture, Tensor] = weakref.WeakKeyDictionary()
        take_deepstack(model)

    @torch.inference_mode()
    def encode(self, picture: Picture, inputs: dict[str, Tensor]) -> None:
        self._features[picture] = image_features(self.model, inputs, self.model.get_input_embeddings().weight)

    def features(self, picture: Picture) -> Tensor:
        """Under the weights of this moment: [placeholders, 1 + deepstack layers, hidden]."""
        if picture not in self._features:
            self.encode(picture, self.processor.inputs(picture.file))
        return self._features[picture]

    def forget(self) -> None:
        """Call it when the tower's weights have changed."""
        self._features.clear()


class PromptImages:
    """The images of one request."""

    def __init__(self, tower: Tower, tokens: Sequence[int], pictures: Sequence[Picture]) -> None:
        self._tower = tower
        self._is_image = np.array(tokens) == tower.processor.placeholder_id
        ends = list(accumulate(picture.placeholders for picture in pictures))
        self._placed = list(map(Placed, pictures, np.split(np.flatnonzero(self._is_image), ends)))
        self._mrope = None
        self.shift = 0  # from the index of a token after the prompt to its position
        if pictures[0].grid:
            self._mrope, following = mrope_positions(len(tokens), self._placed)
            self.shift = following - len(tokens)
        self.spans: list[slice] = []  # in which tokens attend to each other in both directions
        if family_of(tower.model.config).attends_within_images:
            self.spans = [slice(places[0], places[-1] + 1) for _, places in self._placed]

    def inputs(self, ids: Tensor) -> dict[str, Any]:
        """The model's keyword arguments for the prompt, whose tokens are [1, tokens]."""
        places = torch.tensor(np.flatnonzero(self._is_image), device=ids.device)
        features = ImageFeatures(places, torch.cat([self._tower.features(picture) for picture, _ in self._placed]))
        embeddings = self._tower.model.get_input_embeddings()(ids)
        inputs = {"inputs_embeds": features.embedded(embeddings)} | features.for_layers()
        if self._mrope is not None:
            inputs["position_ids"] = torch.tensor(self._mrope[:, None], device=ids.device)
        if self.spans:
            inputs["token_type_ids"] = ids.new_tensor(self._is_image[None])
        return inputs
