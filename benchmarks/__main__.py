"""Times the workloads, prints a table and writes `build/bench.csv`."""

import argparse
import csv
import pkgutil
from pathlib import Path

import torch

from benchmarks.timing import Row
from metatrail.algorithms.engine.process import choose_matrix_products, keep_freed_memory
from metatrail.algorithms.gpu import forget_recordings, use_float32

# Each is a function from a device to its rows. It is imported only when asked for, so that the
# kernel rows need nothing but PyTorch.
KERNELS = {
    "maml_omniglot": "benchmarks.episodic:maml_omniglot",
    "ftml_rainbow": "benchmarks.episodic:ftml_rainbow",
    "maml_mini": "benchmarks.episodic:maml_mini",
    "hml_step": "benchmarks.episodic:hml_step",
    "osml_task": "benchmarks.online:osml_task",
    "hml_plus_step": "benchmarks.plus:hml_plus_step",
    "osml_plus_task": "benchmarks.plus:osml_plus_task",
    "resnet12_step": "benchmarks.episodic:resnet12_step",
    "resnet12_maml": "benchmarks.episodic:resnet12_maml",
    "module_step": "benchmarks.episodic:module_step",
    "module_maml": "benchmarks.episodic:module_maml",
}
WORKLOADS = KERNELS | {
    "sweep": "benchmarks.sweep:sweep",
    "label_photos": "benchmarks.label_photos:label_photos",
    "startup": "benchmarks.orchestration:startup",
    "sharding": "benchmarks.sharding:sharding",
    "evaluation": "benchmarks.orchestration:evaluation",
    "checkpoints": "benchmarks.orchestration:checkpoints",
    "bookkeeping": "benchmarks.orchestration:bookkeeping",
}
LONG = {  # these run only when named
    "idle_cores": "benchmarks.plus:idle_cores",
    "osml_stream": "benchmarks.online:osml_stream",
    "overhead": "benchmarks.orchestration:overhead",
    "scale": "benchmarks.orchestration:scale",
    "trial_memory": "benchmarks.orchestration:trial_memory",
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    known, usual = WORKLOADS | LONG, ", ".join(WORKLOADS)
    parser.add_argument("workloads", nargs="*", help=f"by default {usual}; also {', '.join(LONG)}")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("build/bench.csv"))
    parser.add_argument("--brief", action="store_true", help="one line for each workload")
    options = parser.parse_args(arguments)
    if unknown := set(options.workloads) - set(known):
        parser.error(f"no workload {', '.join(sorted(unknown))}; there are {', '.join(known)}")

    torch.set_num_threads(options.threads)
    keep_freed_memory()  # as in a trial; the peers share the process, and so the gain
    choose_matrix_products(large=options.device == "cpu")
    use_float32()
    print(f"PyTorch {torch.__version__}, {options.device}, {options.threads} thread(s), float32")
    if not options.brief:
        print(f"{'workload':<24}{'code':<24}{'seconds':>10}{'warm-up':>10}{'/ ours':>8}")
    rows: list[Row] = []
    for name in options.workloads or WORKLOADS:
        try:
            workload = pkgutil.resolve_name(known[name])
        except ModuleNotFoundError as error:
            print(f"{name} is skipped: it needs {error.name}")
            continue
        forget_recordings()
        for row in workload(options.device):
            (show_briefly if options.brief else show)(row)
            rows.append(row)
            write(rows, options.device, options.out)


def show(row: Row) -> None:
    for name, timing in ({"ours": row.ours} | row.peers).items():
        warm_up = "" if timing.warm_up is None else f"{timing.warm_up:.3f}"
        ratio = "" if name == "ours" else f"{timing.seconds / row.ours.seconds:.2f}"
        line = f"{row.workload:<24}{name:<24}{timing.seconds:>10.4f}{warm_up:>10}{ratio:>8}"
        print(line.rstrip(), flush=True)


def show_briefly(row: Row) -> None:
    ratios = sorted((x.seconds / row.ours.seconds, name) for name, x in row.peers.items())
    peers = "; ".join(f"{name} {ratio:.1f}x" for ratio, name in ratios)
    print(f"{row.workload:<16}{row.ours.seconds * 1000:8.1f} ms  {peers}", flush=True)


def write(rows: list[Row], device: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["workload", "device", "ours_s", "peer", "peer_s", "ratio"])
        for row in rows:
            against = ["", "", ""]
            if row.peers:
                seconds, name = min((timing.seconds, name) for name, timing in row.peers.items())
                against = [name, f"{seconds:.6f}", f"{seconds / row.ours.seconds:.2f}"]
            table.writerow([row.workload, device, f"{row.ours.seconds:.6f}", *against])


if __name__ == "__main__":
    main()
