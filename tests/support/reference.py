"""Slow, plain references for the engine: one task at a time, on `torch.nn.functional`."""

import torch
from torch.nn import functional

from metatrail.algorithms.core import Batch, Key


def random_batch(network, seed, tasks, n, outputs, flat=False):
    """`flat` images are a small patch on a plain background, so that most pools are tied."""
    random = (Key((seed,)) / "batch").generator()
    inputs = random.uniform(size=(tasks, n, *network.input_shape))
    if flat:
        inputs[:, :, 3:] = inputs[:, :, :, 4:] = 0.75
    labels = torch.from_numpy(random.integers(outputs, size=(tasks, n)))
    targets = functional.one_hot(labels, outputs).tolist()
    return Batch(network.tensor(inputs), network.tensor(targets))


def random_weights(network, seed, outputs):
    """Far from the usual start: shifts are not zero, and about a third of the scales negative."""
    key = Key((seed,))
    weights = network.new_body(key) | network.new_head(key, outputs, "random")
    for name, value in weights.items():
        if value.dim() == 1:
            weights[name] = network.tensor((key / name).generator().normal(0.4, 0.8, value.shape))
    return weights


def plain_outputs(network, weights, inputs, training_inputs=None):
    """One task's outputs; normalised by the statistics of `training_inputs`, if there are any."""
    maps = inputs if training_inputs is None else torch.cat([training_inputs, inputs])
    known = len(inputs if training_inputs is None else training_inputs)
    maps = maps.movedim(-1, 1)
    for layer in range(network.depth):
        weight = weights[f"{layer}.weight"]
        if network.convolutional:
            maps = functional.conv2d(maps, weight, padding=1)
            affine = weights[f"{layer}.scale"], weights[f"{layer}.shift"]
            if training_inputs is None:
                maps = functional.batch_norm(maps, None, None, *affine, training=True)
            else:
                variance, mean = torch.var_mean(maps[:known], (0, 2, 3), correction=0)
                maps = functional.batch_norm(maps, mean, variance, *affine)
            maps = functional.max_pool2d(
                maps.relu(), 1 + (layer < network.depth - network.unpooled)
            )
        else:
            maps = functional.linear(maps, weight, weights[f"{layer}.bias"]).relu()
        blocks = maps.split(network.width, 1)
        shares = weights.get(f"{layer}.mix", maps.new_zeros(len(blocks))).softmax(0)
        maps = sum(share * block for share, block in zip(shares, blocks, strict=True))
    maps = maps.movedim(1, -1)
    if "omega.weight" in weights:
        maps = functional.linear(maps, weights["omega.weight"], weights["omega.bias"])
    outputs = functional.linear(maps.flatten(1), weights["head.weight"], weights["head.bias"])
    return outputs[-len(inputs) :]


def plain_loss(network, weights, inputs, targets):
    outputs = plain_outputs(network, weights, inputs)
    if network.regression:
        return functional.mse_loss(outputs, targets)
    return functional.cross_entropy(outputs, targets, label_smoothing=network.smoothing)


def plain_meta_gradient(network, weights, episodes, rate, steps, second_order, fixed=()):
    """MAML's mean query loss and its gradient. Weights named in `fixed` are not adapted."""
    leaves = {name: value.detach().requires_grad_() for name, value in weights.items()}
    names, losses = [name for name in leaves if name not in fixed], []
    for inputs, targets, *query in zip(*episodes.support, *episodes.query, strict=True):
        own = dict(leaves)
        for _ in range(steps):
            loss = plain_loss(network, own, inputs, targets)
            slopes = torch.autograd.grad(loss, [own[n] for n in names], create_graph=second_order)
            own |= {n: own[n] - rate * slope for n, slope in zip(names, slopes, strict=True)}
        losses.append(plain_loss(network, own, *query))
    loss = torch.stack(losses).mean()
    return loss, dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))
