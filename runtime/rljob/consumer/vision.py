"""A vision-language model's frozen tower and connector, without its decoder."""

from collections.abc import Sequence

import torch
from numpy.typing import NDArray

from rljob.consumer.build import materialize
from rljob.cpu_tuning import speed_up_linear_layers
from rljob.models.images import Images
from rljob.models.loading import ModelFiles, empty_model, vision_parts
from rljob.models.resolve import compute_dtype
from rljob.models.vision import image_features
from rljob_api.job import Spec


class ImageEncoder:
    """Turns images into features. It needs no process group, and keeps nothing from one call to the next."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        self._images = Images(spec.model)
        lm = empty_model(spec.model, compute_dtype(spec.model, device.type)).requires_grad_(False)
        files = ModelFiles(spec.model, lm)
        for name in dict(lm.base_model.named_children()).keys() - vision_parts(lm):
            setattr(lm.base_model, name, None)
        lm.lm_head = None
        if device.type == "cpu":
            speed_up_linear_layers(lm)
        materialize(lm, lm, files.read(files.vision), device)
        self.lm = lm

    @torch.no_grad()
    def encode(self, files: Sequence[bytes]) -> list[NDArray]:
        """Each image's `Picture.features`. One at a time, so that none depends on its neighbours."""
        like = next(self.lm.parameters())
        features = (image_features(self.lm, self._images.inputs(file), like).cpu() for file in files)
        return [(each.view(torch.int16) if each.dtype == torch.bfloat16 else each).numpy() for each in features]
