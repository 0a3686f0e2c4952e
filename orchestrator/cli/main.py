"""The `metatrail` command. Commands import what they need, so that help and errors are quick."""

import gc
import json
import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import typer
from rich.console import Console

from metatrail.orchestrator.cli import model_commands
from metatrail.orchestrator.errors import Refusal, SweepError, refuse_windows

app = typer.Typer(
    help="Fair, tuned, resumable comparisons of meta-learners.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", show_default=False)
]
Multirun = Annotated[
    bool, typer.Option("-m", "--multirun", help="Take KEY=A,B as an axis of a grid.")
]
Out = Annotated[str, typer.Argument(metavar="OUT", help="The sweep's folder.")]


def console() -> Console:
    return Console(highlight=False, width=None if sys.stdout.isatty() else 120)


def arguments_of(overrides: list[str] | None, multirun: bool) -> list[str]:
    return [*["-m"] * multirun, *(overrides or [])]


@app.command()
def run(overrides: Overrides = None, multirun: Multirun = False) -> None:
    """Start a sweep, or resume it.

    For example: experiment=omniglot learners=[hml,maml] budget=quick search.trials=8 seeds=3
    out=FOLDER data_root=FOLDER
    """
    from metatrail.orchestrator.config.loading import load

    config = load(arguments_of(overrides, multirun))
    from metatrail.orchestrator.sweep import run_sweep

    if not run_sweep(config, console()):
        raise typer.Exit(1)


@app.command()
def check(
    overrides: Overrides = None,
    multirun: Multirun = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the counts and problems for a script.")
    ] = False,
) -> None:
    """Check the config and data, and estimate time, memory and disk."""
    if as_json:
        from metatrail.orchestrator.cli.check_json import findings

        found = findings(arguments_of(overrides, multirun))
        typer.echo(json.dumps(found, indent=1))
        if found["problems"]:
            raise Refusal(found["problems"][0])
        return
    from metatrail.orchestrator.config.loading import load

    config = load(arguments_of(overrides, multirun))
    from metatrail.orchestrator.cli.check import print_check

    print_check(config, console())


@app.command("config")
def show_config(overrides: Overrides = None, multirun: Multirun = False) -> None:
    """Print each value that the trials would get, and where it came from."""
    from metatrail.orchestrator.cli.show_config import print_config
    from metatrail.orchestrator.config.loading import load

    print_config(load(arguments_of(overrides, multirun)), console())


@app.command("list")
def list_choices() -> None:
    """List the experiments, the learners and their searched rates."""
    from metatrail.orchestrator.cli.listing import print_listing

    print_listing(console())


@app.command()
def status(out: Out) -> None:
    """Show how far a sweep has come."""
    from metatrail.orchestrator.cli.status import print_status
    from metatrail.orchestrator.storage.store import Store

    print_status(Store(out), console())


@app.command()
def report(
    out: Out,
    others: Annotated[
        list[str] | None, typer.Argument(help="Other sweeps, to set beside it.")
    ] = None,
) -> None:
    """Write a sweep's summary and report again, and print its results."""
    from metatrail.orchestrator.report.page import write_report
    from metatrail.orchestrator.report.summary import print_results, write_summary
    from metatrail.orchestrator.storage.store import Store

    store, beside = Store(out), [Store(other) for other in others or []]
    write_summary(store)
    write_report(store, beside)
    print_results(store, console(), beside)
    typer.echo(f"Report: {store.folder / 'report.html'}")


@app.command()
def ui(
    out: Out, port: Annotated[int | None, typer.Option(help="By default 5000, if free.")] = None
) -> None:
    """Browse a sweep in MLflow, on this machine only."""
    from metatrail.orchestrator.storage.store import Store
    from metatrail.orchestrator.tracking.ui import serve

    serve(Store(out), port)


@app.command("cache")
def show_cache(
    folder: Annotated[str | None, typer.Argument(help="If your runs set cache=.")] = None,
    limit: Annotated[
        float | None, typer.Option(min=0, max=1e9, metavar="GB", help="Set its bound.")
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Evict all that is not in use.")] = False,
) -> None:
    """List the decoded images and the copies in the cache."""
    from metatrail.orchestrator.cli.cache import tend_cache

    tend_cache(folder, limit, clear, console())


app.add_typer(model_commands.app)


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit codes: 0 done, 1 no result for some learner, 2 refused, 130 interrupted."""
    interrupts = []

    def interrupt(number: int, frame: object) -> None:
        interrupts.append(number)
        raise KeyboardInterrupt

    gc.set_threshold(50_000)  # our libraries' imports make a million objects, and no garbage
    try:
        refuse_windows()
        for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
                signal.signal(stop, interrupt)
        app(arguments, prog_name="metatrail")
    except Exception as error:
        from metatrail.datasets.cache import UNWRITABLE
        from metatrail.datasets.specs import DataError

        if interrupts:  # an import or a library that was cut short raises what it likes
            sys.exit(130)
        unwritable = isinstance(error, OSError) and error.errno in UNWRITABLE
        if not (unwritable or isinstance(error, Refusal | DataError | SweepError)):
            raise
        typer.echo(f"metatrail: {error}", err=True)
        sys.exit(2 if isinstance(error, Refusal | DataError) else 1)
    finally:
        if "triton" not in sys.modules:  # which would list its frozen objects as leaks
            gc.freeze()  # or Python would walk them all once more as it exits
