"""`python orchestrator/run.py KEY=VALUE ...`, the same as `metatrail run KEY=VALUE ...`.

`ray submit` copies this file alone to the head, so all else comes from the installed package.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Ray puts the script's folder on every worker's path, where its modules could hide others.
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).resolve().parent]
    try:
        from metatrail.orchestrator.cli.main import main
    except ModuleNotFoundError as error:
        print(
            f"Metatrail is not installed for {sys.executable} ({error}).\n"
            "In a clone, run `make install` and use .venv/bin/python, or `pip install .`.",
            file=sys.stderr,
        )
        sys.exit(2)
    main(["run", *sys.argv[1:]])
