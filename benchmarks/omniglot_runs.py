"""A few-shot model's accuracy on the 20 fixed runs of Lake et al. (2015).

Published within-alphabet figures are on these 400 trials. `runs` is the unpacked `all_runs.zip`, of
github.com/brendenlake/omniglot.
"""

import argparse
from pathlib import Path

from metatrail.orchestrator import api
from metatrail.orchestrator.models.model import Model
from metatrail.orchestrator.report.estimates import interval

KEY = "class_labels.txt"  # on each line a test image, and the training image of its class


def accuracy(model: Model, key: Path) -> float:
    runs = key.parents[1]
    pairs = [line.split() for line in key.read_text().splitlines()]
    classifier = model.adapt({known: [runs / known] for _, known in pairs})
    predictions = classifier.predict([runs / test for test, _ in pairs])
    right = [found.label == known for found, (_, known) in zip(predictions, pairs, strict=True)]
    return 100 * sum(right) / len(right)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.omniglot_runs", description=__doc__)
    parser.add_argument("model", type=Path, help="such as OUT/models/hml_plus")
    parser.add_argument("runs", type=Path)
    options = parser.parse_args()
    if not (keys := sorted(options.runs.glob(f"*/{KEY}"))):
        parser.error(f"{options.runs} has no run01/{KEY}; unpack all_runs.zip into it")
    model = api.load(options.model)
    mean, ci95, count = interval([accuracy(model, key) for key in keys])
    print(f"{mean:.1f} ± {ci95:.1f}% over {count} runs")


if __name__ == "__main__":
    main()
