"""Whole commands, with start-up, files and pictures, each beside a floor.

A floor is a Python process that imports torch and pandas, and only reads and writes the same files
with pandas. Large inputs have 500,000 rows.
"""

import tempfile
from pathlib import Path

import driftbridge as db
from benchmarks.common import command, heading, row, seconds

FLOORS = {
    "start": "",
    "write": "pd.DataFrame(torch.randn(500_000, 2).double()).to_csv('x.csv', index=False)",
    "csv": "pd.read_csv('large.csv').to_csv('x.csv', index=False)",
    "parquet": "pd.read_parquet('large.parquet').to_parquet('x.parquet')",
    "draw": "import matplotlib.figure as m; f = m.Figure(); f.subplots(1, 5); f.savefig('x.png')",
}
LINES = {
    "--help": None,
    "fit cells.csv --time day -o course": None,
    "fit cells.csv --columns maturity,fate -o flow": None,
    "validate cells.csv --time day": None,
    "sample course --at 3 -n 1 -o one.csv": "start",
    "sample course --at 3 -n 500000 -o rows.csv": "write",
    "sample flow -n 1 -o rows.csv": "start",
    "transport course one.csv --start 3 --stop 0 -o rows.csv": "start",
    "transport course large.csv --stop 3 -o rows.csv": "csv",
    "transport course large.parquet --stop 3 -o rows.parquet": "parquet",
    "score flow one.csv": "start",
    "score flow cells.csv -o rows.csv": "start",
    "fates course one.csv --start 3 -o rows.csv": "start",
    "fates course cells.csv -o rows.csv": "start",
    "transitions course": "start",
    "report course": "start",
    "report course -o page.html": "draw",
}


def run(data):
    heading("Commands", "Command", "Time", "Peak memory", "Floor", "Ratio")
    with tempfile.TemporaryDirectory() as folder:
        db.branching(1000).to_csv(Path(folder, "cells.csv"), index=False)
        large = db.branching(1000, seed=1).sample(500_000, replace=True, ignore_index=True)
        large.to_csv(Path(folder, "large.csv"), index=False)
        large.to_parquet(Path(folder, "large.parquet"))

        def least(*arguments):
            first = command(arguments, folder)
            return first if first[0] > 3 else min(first, command(arguments, folder))

        floors = {
            name: least("-c", f"import torch, pandas as pd; {code}")[0]
            for name, code in FLOORS.items()
        }
        for line, floor in LINES.items():
            took, peak = least("-m", "driftbridge", *line.split())
            beside = (seconds(floors[floor]), f"{took / floors[floor]:.1f}×") if floor else ("", "")
            row(f"`{line}`", seconds(took), f"{peak:.2f} GB", *beside)
