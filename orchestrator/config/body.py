"""`network.body`: one of ours by name, or a user's file, whose text joins the network's spec."""

from collections.abc import Container
from pathlib import Path

from metatrail.datasets.specs import DataSpec
from metatrail.orchestrator.errors import Refusal, nearest
from metatrail.orchestrator.storage.schema import NetworkSpec

BODIES = ("conv", "resnet12")
SIZES = ("width", "depth", "unpooled")


def with_body(network: NetworkSpec, data: DataSpec, users: Container[str]) -> NetworkSpec:
    """`users` holds the keys that the user has set."""
    body = network.body
    if body not in BODIES and not body.endswith(".py"):
        hint = nearest(body, BODIES)
        raise Refusal(f"No network.body is called {body}. {hint} A file of your own ends in .py.")
    if body != "conv" and (data.backbone or data.source == "regression"):
        takes = "a backbone gives features" if data.backbone else "regression has none"
        raise Refusal(f"network.body={body} takes images, and {takes}. Leave network.body out.")
    if body == "resnet12" and network.depth > 4:
        raise Refusal(f"resnet12 has 4 stages, so network.depth={network.depth} is too many.")
    if body in BODIES:
        return network
    if given := [f"network.{name}" for name in SIZES if f"network.{name}" in users]:
        raise Refusal(f"{body} sets its own sizes. Leave out {' and '.join(given)}.")
    path = Path(body).expanduser()
    try:
        source = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Refusal(f"Cannot read network.body={body}: {error}") from None
    return network.model_copy(update={"body": path.name, "source": source})
