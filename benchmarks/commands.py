"""Whole commands, start-up and files included, beside the floor of importing torch."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import fastest, heading, row, seconds


def run(data):
    heading("Commands", "Command", "Time")
    lines = ["--help", "demo -o demo"]
    lines += [f"sample demo/course --at 3 -n {n} -o rows.csv" for n in (1, 1000, 100_000)]
    lines += ["transport demo/course rows.csv --start 3 --stop 0 -o origins.csv"]
    lines += [f"sample demo/digits -n 10000 -o digits.{suffix}" for suffix in ("npy", "csv")]
    if data is not None:
        lines += ["fit DATA/emt.csv --time samples -o emt", "fit DATA/eb5.csv --time time -o eb"]
        lines += ["fit DATA/cite_pca50.npz --time day -o cite"]
    with tempfile.TemporaryDirectory() as folder:

        def measure(*arguments):
            command = [sys.executable, *arguments]
            return fastest(
                lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True)
            )[1]

        row('`python -c "import torch"`', seconds(measure("-c", "import torch")))
        for line in lines:
            words = [word.replace("DATA", str(Path(data or "").resolve())) for word in line.split()]
            row(f"`driftbridge {line}`", seconds(measure("-m", "driftbridge", *words)))
