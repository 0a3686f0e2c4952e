"""Runs on an AWS head. Writes the autoscaler's copy of the cluster file, which differs in two ways.

Workers get the head's own image, since the head's role may not look up the latest one. And they
are terminated, not stopped: Ray restarts stopped ones first, and so would wait for a full zone.
"""

import json
from pathlib import Path
from typing import Any

import boto3

AS_SENT = Path.home() / "ray_bootstrap_config.yaml"  # every `ray up` writes over it
PREPARED = Path.home() / "metatrail-autoscaler.yaml"


def main() -> None:
    config = json.loads(AS_SENT.read_text())
    ec2 = boto3.resource("ec2", config["provider"]["region"])

    def instances(kind: str, *states: str) -> list[Any]:
        wanted = {
            "tag:ray-cluster-name": [config["cluster_name"]],
            "tag:ray-node-type": [kind],
            "instance-state-name": list(states),
        }
        filters = [{"Name": name, "Values": values} for name, values in wanted.items()]
        return list(ec2.instances.filter(Filters=filters))

    (head,) = instances("head", "running")
    nodes = {name: each["node_config"] for name, each in config["available_node_types"].items()}
    heads_image = nodes.pop(config["head_node_type"])["ImageId"]
    for node in nodes.values():
        if node["ImageId"] == heads_image:
            node["ImageId"] = head.image_id
    config["provider"]["cache_stopped_nodes"] = False
    draft = PREPARED.with_suffix(".partial")  # a running autoscaler reads the file again and again
    draft.write_text(json.dumps(config))
    draft.replace(PREPARED)

    for worker in instances("worker", "stopping", "stopped"):  # left by `ray down`
        worker.terminate()


if __name__ == "__main__":
    main()
