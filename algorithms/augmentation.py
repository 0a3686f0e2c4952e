"""Changes of an image that keep its label. Images are `[tasks, n, height, width, channels]`."""

from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import functional

from metatrail.algorithms.core import Batch, Episodes, Key, to_device

SHIFTS = ((0, 0), (1, 1), (-1, -1), (1, -1), (-1, 1), (0, 1), (0, -1), (1, 0), (-1, 0))


class Augmentation(NamedTuple):
    jitter: float = 0.0  # the most that each entry of an affine map departs from the identity's
    mirror: bool = False
    views: int = 1  # of a test image, whose features are averaged
    colour: float = 0.0  # the most that a factor on saturation, contrast or brightness leaves 1

    def __call__(self, batch: Batch, key: Key) -> Batch:
        """Each training image under its own random changes. Vectors stay as they are."""
        if batch.inputs.dim() < 5:
            return batch
        images = batch.inputs
        if self.colour:
            images = self.recoloured(images, key / "colour")
        if self.jitter or self.mirror:
            images = self.moved(images, key)
        return Batch(images, batch.targets)

    def recoloured(self, images: Tensor, key: Key) -> Tensor:
        factors = 1 + key.generator().uniform(-self.colour, self.colour, (3, *images.shape[:2]))
        on_device = to_device(factors, images.device).to(images.dtype)
        saturation, contrast, brightness = on_device[..., None, None, None]
        images = images.mean(-1, keepdim=True).lerp(images, saturation)
        images = images.mean((2, 3, 4), keepdim=True).lerp(images, contrast)
        return images.mul(brightness).clamp(0, 1)

    def moved(self, images: Tensor, key: Key) -> Tensor:
        random, planes = key.generator(), images.flatten(0, 1).permute(0, 3, 1, 2)
        maps = np.eye(2, 3) + random.uniform(-self.jitter, self.jitter, (len(planes), 2, 3))
        if self.mirror:
            maps[:, 0] *= random.choice([-1, 1], (len(planes), 1))
        affine = to_device(maps, planes.device).to(planes.dtype)
        grid = functional.affine_grid(affine, list(planes.shape), align_corners=False)
        moved = functional.grid_sample(planes, grid, padding_mode="border", align_corners=False)
        return moved.permute(0, 2, 3, 1).reshape(images.shape)

    def episodes(self, episodes: Episodes, key: Key) -> Episodes:
        support, query, classes = episodes
        return Episodes(self(support, key / "support"), self(query, key / "query"), classes)

    def view(self, images: Tensor, number: int) -> Tensor:
        """View 0 is the image. The others are moved by a pixel, and every second one mirrored."""
        if number == 0:
            return images
        for axis, shift in enumerate(SHIFTS[number], 2):
            side = images.shape[axis]
            places = (np.arange(side) + shift).clip(0, side - 1)
            images = images.index_select(axis, to_device(places, images.device))
        return images.flip(3) if self.mirror and number % 2 else images
