"""The commands and their options."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

import driftbridge as db

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A folder that `fit` wrote.")]
Output = Annotated[
    Path,
    typer.Option(
        "--output", "-o", metavar="FILE", help="A .csv, .tsv, .npy or .npz file to write."
    ),
]
Seed = Annotated[int | None, typer.Option(min=0, metavar="N", help="Makes the result repeatable.")]
Steps = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Time steps in each span.  [default: enough]")
]


def _version(wanted: bool) -> None:
    if wanted:
        print(f"driftbridge {db.__version__}")
        raise typer.Exit


@app.callback()
def about(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, help="Show the version.")
    ] = False,
) -> None:
    """Fit flows and Schrödinger bridges to tables of samples. Try `driftbridge demo`."""


@app.command()
def fit(
    data: Annotated[
        str,
        typer.Argument(
            metavar="DATA", help="A .csv, .tsv, .npy or .npz file, with a sample in each row."
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="RUN", help="The folder to save in.")
    ],
    target: Annotated[
        str | None, typer.Argument(metavar="[TARGET]", help="A second table, to bridge to.")
    ] = None,
    time: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column that holds each row's time.")
    ] = None,
    sigma: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="S",
            help="A bridge's noise, in data units per square root of a time unit; "
            "0 is optimal transport.  [default: from the data]",
        ),
    ] = None,
    paired: Annotated[
        bool, typer.Option("--paired", help="Row i is known to have become row i.")
    ] = False,
    columns: Annotated[
        str | None,
        typer.Option(metavar="A,B,…", help="The features.  [default: numbers that are not ids]"),
    ] = None,
    method: Annotated[
        str | None, typer.Option(metavar="M", help="neural or gaussian.  [default: neural]")
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Training steps in each span.  [default: from the data]"
        ),
    ] = None,
    seed: Seed = 0,
) -> None:
    """Fit a flow, a bridge between two tables, or a time course."""
    from driftbridge.files import replacing
    from driftbridge.store import check_destination

    check_destination(output)
    names = None if columns is None else [name.strip() for name in columns.split(",")]
    model = db.fit(
        data,
        target,
        time=time,
        sigma=sigma,
        paired=paired,
        columns=names,
        method=method,
        steps=steps,
        seed=seed,
    )
    figures = {"samples.png": db.plot.samples(model), "paths.png": db.plot.paths(model)}
    model.save(output)
    for name, figure in figures.items():
        with replacing(output / name) as draft:
            figure.savefig(draft)
    print(f"{model.report}\n\nSaved in {output}, with the pictures {' and '.join(figures)}.")


@app.command()
def sample(
    run: Run,
    output: Output,
    n: Annotated[int, typer.Option("-n", min=1, metavar="N", help="How many rows.")] = 1000,
    at: Annotated[
        str | None, typer.Option(metavar="T", help="Their time.  [default: the last]")
    ] = None,
    steps: Steps = None,
    seed: Seed = None,
) -> None:
    """Draw new rows, at any time in the fitted span."""
    from driftbridge.data.output import check_output, write

    check_output(output)
    write(db.load(run).sample(n, at, steps=steps, seed=seed), output)
    print(f"Wrote {n:,} rows to {output}.")


@app.command()
def transport(
    run: Run,
    rows: Annotated[str, typer.Argument(metavar="ROWS", help="A table with the model's features.")],
    output: Output,
    start: Annotated[
        str | None,
        typer.Option(
            metavar="T", help="The rows' time.  [default: their time column, or the first]"
        ),
    ] = None,
    stop: Annotated[
        str | None,
        typer.Option(
            metavar="T", help="Where to carry them; it may be earlier.  [default: the last]"
        ),
    ] = None,
    steps: Steps = None,
    seed: Seed = None,
) -> None:
    """Carry rows, seen or not, forward or backward in time."""
    from driftbridge.data.output import check_output, write
    from driftbridge.data.tables import read, split_path

    check_output(output)
    model, table = db.load(run), read(rows)
    if output.exists() and output.samefile(split_path(rows)[0]):
        raise db.InputError(f"The output {output} is the input. Choose another name.")
    result = model.transport(table, start, stop, steps=steps, seed=seed)
    if table.kind == "frame" and output.suffix.lower() in (".npy", ".npz"):
        result = result.iloc[:, model.schema.locate(table)]
    write(result, output)
    print(f"Wrote {len(result):,} rows to {output}.")


@app.command()
def report(run: Run) -> None:
    """Print what a fit chose and how well it matches the data."""
    print(db.load(run).report)


@app.command()
def demo(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to fill.")
    ] = Path("demo"),
) -> None:
    """Run the main job on built-in data, showing each command."""
    from driftbridge.cli.demo import prepare

    for remark, command in prepare(output):
        print(f"\n# {remark}\n$ driftbridge {shlex.join(command)}", flush=True)
        app(command, prog_name="driftbridge", standalone_mode=False)
    print("\nPictures:", *sorted(output.glob("*/*.png")), sep="\n  ")
