"""Whether an experiment's network suits its images."""

from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.storage.schema import NetworkSpec, TrialSpec


def check_depth(network: NetworkSpec, input_shape: tuple[int, ...]) -> None:
    if len(input_shape) < 3 or network.is_users_own:
        return
    side = min(input_shape[:-1])
    allowed = side.bit_length() - 1 + network.unpooled
    if network.depth > allowed:
        raise Refusal(
            f"Pooling halves the image, and {side} pixels allow {allowed} blocks, not "
            f"network.depth={network.depth}. Lower it, or raise data.size."
        )


def check_module(spec: TrialSpec) -> None:
    """Build a user's body, and try it on a few images."""
    if not spec.network.is_users_own:
        return
    from metatrail.algorithms.bodies.module import Module
    from metatrail.algorithms.bodies.module_checks import verify
    from metatrail.orchestrator.trial.build import build_network

    try:
        body = build_network(spec, "cpu").layers
        assert isinstance(body, Module)
        verify(body)
    except Exception as error:  # the user's code may raise anything
        side, _, channels = spec.data.input_shape
        kind = "" if type(error) in (ValueError, TypeError) else f"{type(error).__name__}: "
        raise Refusal(
            f"Cannot use {spec.network.body} on images of {channels}x{side}x{side}: {kind}{error}"
        ) from None
