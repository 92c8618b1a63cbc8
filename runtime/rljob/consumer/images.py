"""Images in a micro-batch: where they stand, and what a forward pass takes for them."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from rljob.consumer.layers import LayerForward
from rljob.core.batching import Pack, PrefixTree
from rljob.core.pictures import Picture, Placed, mrope_positions, placed_in
from rljob.models.families import deepstack_layers, family_of
from rljob.models.images import Images
from rljob.models.loading import vision_parts
from rljob.models.transfer import to_device
from rljob.models.vision import ImageFeatures, ImageKeys, image_features, masks_within_images, take_deepstack
from rljob_api.model import Model


class ImageLayout:
    """The images of a micro-batch. A place is an index into all its segments, end to end, over all sequence shards."""

    def __init__(
        self,
        segments: Sequence[NDArray],
        parents: Sequence[int | None],
        prompts: Sequence[tuple[PrefixTree, int]],
        shard: slice,
        device: torch.device,
    ) -> None:
        """Takes each segment's tokens and parent, and each tree with the place at which it begins."""
        self._parents = parents
        self._shard = shard
        self._device = device
        self._bounds = [0, *accumulate(map(len, segments))]
        self._placed: list[list[Placed]] = []  # in each segment, from its own start
        firsts = [start for _, start in prompts]
        for tokens, start in zip(segments, self._bounds, strict=False):
            tree, _ = prompts[bisect_right(firsts, start) - 1]
            self._placed.append(placed_in(tokens, tree.images))
        self.in_shard: dict[Picture, list[tuple[NDArray, NDArray]]] = {}
        """For each showing of an image in this rank's shard: indices into the shard, and into the image's features."""
        for placed, start in zip(self._placed, self._bounds, strict=False):
            for picture, within in placed:
                places = start + within
                own = np.flatnonzero((shard.start <= places) & (places < shard.stop))
                if len(own):
                    self.in_shard.setdefault(picture, []).append((places[own] - shard.start, own))

    @cached_property
    def mrope(self) -> Tensor | None:
        """The shard's M-RoPE positions, [3, tokens], if the model has such. A segment goes on from its parent's."""
        if not any(picture.grid for placed in self._placed for picture, _ in placed):
            return None
        runs = []
        nexts: list[int] = []
        for placed, parent, length in zip(self._placed, self._parents, np.diff(self._bounds), strict=True):
            positions, following = mrope_positions(length, placed, 0 if parent is None else nexts[parent])
            runs.append(positions)
            nexts.append(following)
        return to_device(self._device, np.concatenate(runs, axis=1)[:, self._shard])[0]

    @cached_property
    def keys(self) -> list[ImageKeys]:
        """What each image attends to, if that is its ancestors and all of itself."""
        contexts = []
        sizes = []
        for segment, placed in enumerate(self._placed):
            for _, places in placed:
                runs = [self._bounds[segment] + np.arange(places[-1] + 1)]
                above = self._parents[segment]
                while above is not None:
                    runs.insert(0, np.arange(self._bounds[above], self._bounds[above + 1]))
                    above = self._parents[above]
                contexts.append(np.concatenate(runs))
                sizes.append(len(places))
        return list(map(ImageKeys, to_device(self._device, *contexts), sizes))


class ImageReader:
    """Gives a trainer's model its images. Make it before the model is divided.

    A frozen tower has encoded them before the step. One that is trained stays in the first stage, beside the embedding,
    and is gathered with that. So no collective depends on the images that a rank has.
    """

    def __init__(self, lm: PreTrainedModel, model: Model, dtype: torch.dtype, is_first_stage: bool) -> None:
        self._lm = lm
        self._dtype = dtype
        self._is_first_stage = is_first_stage
        self._attends_within_images = family_of(lm.config).attends_within_images
        self._depth = 1 + deepstack_layers(lm.config)
        take_deepstack(lm)
        towers = [lm.base_model.get_submodule(part) for part in vision_parts(lm)]
        self._processor = Images(model) if towers else None
        for module in (module for tower in towers for module in tower.modules()):
            if isinstance(module, GradientCheckpointingLayer):  # an image has several patches for each of its tokens
                LayerForward(module).is_recomputed = True

    def inputs(self, images: ImageLayout, inputs: dict[str, Any], positions: Tensor) -> dict[str, Any]:
        """The model's keyword arguments, given those that it would have for text. `positions` are [rows, tokens]."""
        inputs = dict(inputs)
        features = self._features(images, positions.device)
        if "input_ids" in inputs:
            embeddings = self._lm.get_input_embeddings()(inputs.pop("input_ids"))
            inputs["inputs_embeds"] = features.embedded(embeddings) if features else embeddings
        if features:
            inputs |= features.for_layers()
        if images.mrope is not None:
            inputs["position_ids"] = torch.cat([positions[None], images.mrope.view(3, *positions.shape)])
        if self._attends_within_images and "segments" in inputs:
            inputs["segments"].images = images.keys
        elif self._attends_within_images:
            is_image = torch.zeros_like(positions)
            for places, size in images.keys:
                is_image.view(-1)[places[-size:]] = 1
            config = self._lm.config.get_text_config()
            inputs["attention_mask"] = masks_within_images(config, inputs["inputs_embeds"], is_image)
        return inputs

    def with_sample(self, trees: Pack) -> Pack:
        """For a start-up check: the trees with a made-up image in each prompt, and again in each last node."""
        hidden = self._lm.config.get_text_config().hidden_size
        features = np.random.default_rng(0).normal(size=(6, self._depth, hidden)).astype(np.float32)
        picture = Picture(b"", 6, (2, 3) if family_of(self._lm.config).has_mrope else None, features)
        shown = []
        for tree in trees:
            (trajectory,) = tree.trajectories
            *others, last = trajectory.nodes
            columns = {name: np.insert(each, 2, [0] * 6) for name, each in last.columns.items()}
            last = replace(last, tokens=np.insert(last.tokens, 2, [-1] * 6), columns=columns)
            trajectories = [replace(trajectory, nodes=[*others, last])]
            shown.append(PrefixTree(np.insert(tree.prompt, 2, [-1] * 6), trajectories, {-1: picture}))
        return shown

    def _features(self, images: ImageLayout, device: torch.device) -> ImageFeatures | None:
        """Those of this rank's shard. An image that stands in it several times is encoded once."""
        if not images.in_shard or (self._depth == 1 and not self._is_first_stage):
            return None
        places = []
        values = []
        for picture, showings in images.in_shard.items():
            encoded = self._encoded(picture, device)
            if encoded is None:
                return None
            own_places, rows = to_device(device, *map(np.concatenate, zip(*showings, strict=True)))
            places.append(own_places)
            values.append(encoded.index_select(0, rows))
        return ImageFeatures(torch.cat(places), torch.cat(values))

    def _encoded(self, picture: Picture, device: torch.device) -> Tensor | None:
        if self._processor and picture.file:
            like = torch.empty(0, dtype=self._dtype, device=device)
            return image_features(self._lm, self._processor.inputs(picture.file), like)
        if picture.features is None:  # a later stage of a trained tower's model, which the preflight has kept from them
            assert not self._is_first_stage
            return None
        (features,) = to_device(device, picture.features)
        return features.view(torch.bfloat16) if features.dtype == torch.int16 else features
