"""Images among tokens: how a tree of token ids holds them, and the positions that they take.

An image stands in a prompt or a node as a run of placeholders, one for each vector that the vision tower makes of it.
There they have a negative id, which is the image's own within its group. So two histories have equal tokens only if
they have equal images, and no token that was sampled can be taken for a part of one.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Picture:
    """An image that a model is shown. A group has one object for each, by which an engine knows to encode it once."""

    file: bytes = field(repr=False)  # empty for a trainer that needs only the features
    placeholders: int
    grid: tuple[int, int] | None = None  # their rows and columns, if the model gives them positions in two dimensions
    # The frozen tower's, once a step has them: [placeholders, 1 + deepstack layers, hidden], bfloat16 as int16.
    features: NDArray | None = field(default=None, repr=False)


Pictures = Mapping[int, Picture]
"""A group's images, by their placeholders' id."""


class Placed(NamedTuple):
    """One showing of an image."""

    picture: Picture
    places: NDArray[np.int64]  # [placeholders]. Some models have other tokens between an image's tiles


def placed_in(tokens: NDArray, pictures: Pictures) -> list[Placed]:
    """The images among these tokens, in order."""
    places = np.flatnonzero(tokens < 0)
    found = []
    while len(places):
        id = int(tokens[places[0]])
        picture = pictures[id]
        own, places = np.split(places, [picture.placeholders])
        if np.count_nonzero(tokens[own] == id) != picture.placeholders:
            raise ValueError(f"an image has lost some of its {picture.placeholders} placeholders")
        found.append(Placed(picture, own))
    return found


def shown_in(runs: Iterable[NDArray], pictures: Pictures) -> dict[int, Picture]:
    """Those of the images that stand in any of these runs of tokens."""
    ids = {id for tokens in runs for id in np.unique(tokens[tokens < 0]).tolist()} if pictures else set()
    return {id: picture for id, picture in pictures.items() if id in ids}


def mrope_positions(length: int, images: Iterable[Placed], first: int = 0) -> tuple[NDArray[np.int64], int]:
    """Multimodal RoPE (M-RoPE): a run's time, row and column, [3, length], and the position of the text that follows.

    Text has one position on all three axes. An image has one time, and advances the text by its longer side.
    """
    steps = np.ones(length, np.int64)
    within = np.zeros((3, length), np.int64)
    for picture, places in images:
        assert picture.grid
        steps[places] = 0
        steps[places[-1]] = max(picture.grid)
        within[1:, places] = np.unravel_index(np.arange(len(places)), picture.grid)
    return first + np.cumsum(steps) - steps + within, first + int(steps.sum())
