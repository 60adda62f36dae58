"""The application, and the options that several commands share."""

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

Run = Annotated[
    str,
    typer.Argument(metavar="RUN", help="A folder that `fit` wrote, or a Hugging Face repository."),
]
Output = Annotated[
    Path,
    typer.Option(
        "--output",
        "-o",
        metavar="FILE",
        help="A .csv, .tsv, .xlsx, .parquet, .h5ad, .npy or .npz file to write.",
    ),
]
Seed = Annotated[int | None, typer.Option(min=0, metavar="N", help="Makes the result repeatable.")]
Steps = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Time steps in each span.  [default: enough]")
]


Device = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="cpu, cuda, cuda:1 or mps.  [default: the best one]"),
]
Given = Annotated[
    str | None,
    typer.Option(metavar="LABEL", help="The class, or numbers with commas, to condition on."),
]

Rows = Annotated[
    str,
    typer.Argument(
        metavar="ROWS", help="A table or h5ad file with the model's features, or images."
    ),
]
Start = Annotated[
    str | None,
    typer.Option(metavar="T", help="The rows' time.  [default: their time column, or the first]"),
]
Genes = Annotated[
    str | None,
    typer.Option(
        metavar="A,B,…", help="For cells, give these genes, or 'all', in place of the coordinates."
    ),
]
By = Annotated[
    str | None,
    typer.Option(metavar="COLUMN", help="An annotation that the fit kept, such as a cell type."),
]


def names(text: str | None) -> list[str] | None:
    """A list that was written with commas."""
    return None if text is None else [name.strip() for name in text.split(",")]


def check_apart(output: Path, rows: str) -> None:
    """Refuse to write over the input."""
    from driftbridge.data.series import members
    from driftbridge.data.tables import split_path

    for member in members(rows) or [rows]:
        source = split_path(str(member))[0]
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
