"""The command that shows the others."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from driftbridge.cli.app import app


@app.command()
def demo(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to fill.")
    ] = Path("demo"),
) -> None:
    """Run the main job on built-in data, showing each command."""
    from driftbridge.cli.examples import prepare

    for remark, command in prepare(output):
        print(f"\n# {remark}\n$ driftbridge {shlex.join(command)}", flush=True)
        app(command, prog_name="driftbridge", standalone_mode=False)
    print("\nTo look at:", *sorted([*output.glob("*/*.png"), *output.glob("*/*.html")]), sep="\n  ")
