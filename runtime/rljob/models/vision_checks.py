"""The preflight's checks of a job's vision tower."""

import math

from rljob.errors import UserError
from rljob.models.families import deepstack_layers, family_of
from rljob.models.resolve import load_config
from rljob_api.job import Spec


def check_vision(spec: Spec, stays_text: bool = False) -> Spec:
    """Refuses what the model cannot do with images. Returns the spec with `model.images`, if the job implies it.

    In a run that `stays_text`, an `imagesField` implies nothing, and a row that has an image is refused.
    """
    config = load_config(spec.model)
    family = family_of(config)
    for field, is_set in (("visionEncoder", spec.vision_encoder), ("model.images", spec.model.images)):
        if is_set and not family.sees_images:
            raise UserError(f"{field} is set, but {spec.model.name!r} is trained on text alone. Remove it.")
    if spec.trains_tower:
        _check_trained_tower(spec, config.get_text_config().num_hidden_layers, deepstack_layers(config))
    data = spec.data
    columns = [data.images_field if each.images_field is None else each.images_field for each in data.train + data.eval]
    if family.images_are_optional and (spec.vision_encoder or (any(columns) and not stays_text)):
        return spec.model_copy(update={"model": spec.model.model_copy(update={"images": True})})
    return spec


def _check_trained_tower(spec: Spec, layers: int, deepstack: int) -> None:
    assert spec.vision_encoder
    if spec.model.lora:
        raise UserError("visionEncoder.train is set, but model.lora trains only an adapter. Remove one of them.")
    if spec.vision_encoder.role:
        raise UserError(
            "visionEncoder.role is set, but under visionEncoder.train the tower is a part of the policy, on the "
            "consumers. Remove one of them."
        )
    stages = spec.consumers.parallelism.pipeline
    if min(1 + deepstack, layers) > math.ceil(layers / stages):
        raise UserError(
            f"consumers.parallelism.pipeline is {stages}, but under visionEncoder.train the first stage must hold "
            f"{min(1 + deepstack, layers)} of the {layers} layers, which take the tower's features. Use fewer stages."
        )
