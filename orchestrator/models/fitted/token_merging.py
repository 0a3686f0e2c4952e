"""Token merging. Bolya et al. (2023), arXiv:2210.09461.

Halfway through a vision transformer, patches of sky or shelf have become so alike that one can
stand for several. Merging a third of them there saves a sixth of the work.
"""

import torch
from torch import Tensor, nn

MERGED_SHARE = 1 / 3


def with_merged_tokens(network: nn.Module) -> None:
    """Only SigLIP is changed, since the loss has been measured on no other."""
    if type(network).__name__ in ("SiglipVisionModel", "SiglipVisionTransformer"):
        encoder = network.get_submodule("encoder")
        layers = list(encoder.get_submodule("layers").children())
        half = len(layers) // 2
        encoder.layers = nn.ModuleList([*layers[:half], OnMergedTokens(layers[half:])])


class OnMergedTokens(nn.Module):
    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, tokens: Tensor, *_: object, **__: object) -> Tensor:
        """`[images, tokens, channels]`, in and out."""
        members = groups_of(tokens)
        sizes = members.sum(2, keepdim=True)
        merged = members @ tokens / sizes
        for layer in self.layers:  # a group draws the attention of all its members
            merged = layer(merged, sizes.log().mT[:, None])
        return members.mT @ merged


def groups_of(tokens: Tensor) -> Tensor:
    """`[images, groups, tokens]`. The even tokens that lie nearest to an odd one join it."""
    count = tokens.shape[1]
    even, odd = tokens[:, ::2], tokens[:, 1::2]
    squares = even.square().sum(2, keepdim=True) - 2 * even @ odd.mT + odd.square().sum(2)[:, None]
    distances, nearest = squares.min(2)
    alone = distances.topk(even.shape[1] - int(MERGED_SHARE * count)).indices
    places = torch.arange(count, device=tokens.device).expand(len(tokens), -1)
    leaders_of_even = (2 * nearest + 1).scatter(1, alone, 2 * alone)
    leaders = places.scatter(1, places[:, ::2], leaders_of_even)
    kept = torch.cat([2 * alone, places[:, 1::2]], 1)
    return (kept[:, :, None] == leaders[:, None]).to(tokens.dtype)
