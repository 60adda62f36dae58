"""The commands and their options."""

import shlex
from pathlib import Path
from typing import Annotated, Any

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


Given = Annotated[
    str | None,
    typer.Option(metavar="LABEL", help="The class, or numbers with commas, to condition on."),
]

BATCH_VALUES = 2**21
"""Numbers sampled and written at a time."""


def _names(text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",")]


def _check_apart(output: Path, rows: str) -> None:
    from driftbridge.data.tables import split_path

    source = split_path(rows)[0]
    if output.exists() and source.exists() and output.samefile(source):
        raise db.InputError(f"The output {output} is the input. Choose another name.")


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
            metavar="DATA",
            help="A .csv, .tsv, .npy or .npz file of samples in rows, or a folder of images.",
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="RUN", help="The folder to save in.")
    ],
    target: Annotated[
        str | None,
        typer.Argument(metavar="[TARGET]", help="A second table or folder, to bridge to."),
    ] = None,
    time: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column that holds each row's time.")
    ] = None,
    label: Annotated[
        str | None,
        typer.Option(metavar="COLUMN,…", help="What to condition on: classes, or numbers."),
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
        str | None,
        typer.Option(
            metavar="M",
            help="For a bridge mixture, grid, neural or gaussian  [default: chosen]; for a flow "
            "neural, optimal, reflow or meanflow.",
        ),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Training steps in each span.  [default: from the data]"
        ),
    ] = None,
    network: Annotated[
        str | None, typer.Option(metavar="NAME", help="mlp, unet or transformer.")
    ] = None,
    size: Annotated[
        int | None,
        typer.Option(metavar="N", help="Pixels on an image's longer side.  [default: at most 64]"),
    ] = None,
    guided: Annotated[
        float | None,
        typer.Option(min=1, metavar="W", help="Learn guidance from 1 to W, to sample in one pass."),
    ] = None,
    seed: Seed = 0,
) -> None:
    """Fit a flow, a bridge between two tables, or a time course."""
    from driftbridge.files import replacing
    from driftbridge.store import check_destination

    check_destination(output)
    options: dict[str, Any] = {} if guided is None else {"guided": (1, guided)}
    model = db.fit(
        data,
        target,
        time=time,
        sigma=sigma,
        paired=paired,
        label=_names(label) if label and "," in label else label,
        columns=_names(columns),
        network=network,
        size=size,
        method=method,
        steps=steps,
        seed=seed,
        **options,
    )
    model.save(output)
    print(f"{model.report}\n\nSaved in {output}.")
    for name, draw in (("samples.png", db.plot.samples), ("paths.png", db.plot.paths)):
        with replacing(output / name) as draft:
            draw(model).savefig(draft)
        print(f"Drew {output / name}.")


@app.command()
def sample(
    run: Run,
    output: Output,
    n: Annotated[int, typer.Option("-n", min=1, metavar="N", help="How many rows.")] = 1000,
    at: Annotated[
        str | None, typer.Option(metavar="T", help="Their time.  [default: the last]")
    ] = None,
    given: Given = None,
    guidance: Annotated[
        float, typer.Option(min=0, metavar="W", help="Above 1, more typical of the label.")
    ] = 1.0,
    noise: Annotated[
        float, typer.Option(min=0, metavar="W", help="Sample a flow by its SDE with this noise.")
    ] = 0.0,
    steps: Steps = None,
    seed: Seed = None,
) -> None:
    """Draw new rows, at any time in the fitted span.

    For images, the output may also be a folder, for PNG files and a contact sheet, or one PNG
    file, for the sheet alone.
    """
    from driftbridge.data import images
    from driftbridge.data.output import ARRAYS, check_output, write_batches
    from driftbridge.numerics.random import as_generator

    model, suffix = db.load(run), output.suffix.lower()
    schema, generator = model.schema, as_generator(seed)
    if given is not None:
        model = model.given(given, guidance)
    elif guidance != 1:
        raise db.InputError("--guidance needs a label to guide toward: add --given.")
    size = max(1, BATCH_VALUES // len(schema.constants))
    batches = (
        model.sample(min(size, n - first), at, steps=steps, noise=noise, seed=generator)
        for first in range(0, n, size)
    )
    if schema.image and suffix == ".png":
        if n > min(size, 1000):
            raise db.InputError(
                f"One sheet holds at most {min(size, 1000)} images. Lower -n, or name a folder."
            )
        images.write_sheet(schema.pixels(next(batches)), output)
    elif schema.image and (not suffix or output.is_dir()):
        images.check_folder(output)
        images.write_images(map(schema.pixels, batches), output)
    else:
        check_output(output)
        if schema.columns and suffix in ARRAYS:  # the features alone
            batches = (batch.iloc[:, : len(schema.columns)] for batch in batches)
        write_batches(batches, n, output)
    print(f"Wrote {n:,} {'images' if schema.image else 'rows'} to {output}.")


@app.command()
def score(
    run: Run,
    rows: Annotated[str, typer.Argument(metavar="ROWS", help="A table, or a folder of images.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="For each row's score.")
    ] = None,
    given: Given = None,
    seed: Seed = 0,
) -> None:
    """Give the log-density of rows under a flow."""
    from driftbridge.data.output import ARRAYS, check_output, write

    if output is not None:
        check_output(output)
        _check_apart(output, rows)
    model = db.load(run)
    scores = (model if given is None else model.given(given)).likelihood(rows, seed=seed)
    if output is not None:
        write(scores["log_prob"] if output.suffix.lower() in ARRAYS else scores, output)
    for name, unit in (("log_prob", "nats a row"), ("bits_per_dim", "bits a dimension")):
        if name in scores:
            print(
                f"{scores[name].mean():.4f} ± {scores[name].sem():.4f} {unit}, over "
                f"{len(scores):,} rows"
            )


@app.command()
def transport(
    run: Run,
    rows: Annotated[
        str, typer.Argument(metavar="ROWS", help="A table with the model's features, or images.")
    ],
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
    from driftbridge.data import images
    from driftbridge.data.output import check_output, write

    _check_apart(output, rows)
    model = db.load(run)
    pictures = model.schema.image and (not output.suffix or output.is_dir())
    (images.check_folder if pictures else check_output)(output)
    table = model.read(rows)
    result = model.transport(table, start, stop, steps=steps, seed=seed)
    if table.kind == "frame" and output.suffix.lower() in (".npy", ".npz"):
        result = result.iloc[:, model.schema.locate(table)]
    if pictures:
        images.write_images([model.schema.pixels(result)], output)
    else:
        write(result, output)
    print(f"Wrote {len(result):,} rows to {output}.")


@app.command()
def validate(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A table with three or more times.")],
    time: Annotated[str, typer.Option(metavar="COLUMN", help="The column of each row's time.")],
    sigma: Annotated[float | None, typer.Option(min=0, metavar="S", help="As for fit.")] = None,
    columns: Annotated[str | None, typer.Option(metavar="A,B,…", help="As for fit.")] = None,
    method: Annotated[str | None, typer.Option(metavar="M", help="As for fit.")] = None,
    rows: Annotated[
        int, typer.Option(min=2, metavar="N", help="The most of each snapshot to compare.")
    ] = 2000,
    seed: Seed = 0,
) -> None:
    """Leave out each inner time, and score its prediction beside simple baselines."""
    options = {"sigma": sigma, "columns": _names(columns), "method": method}
    print(db.validate(data, time=time, rows=rows, seed=seed, **options))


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
