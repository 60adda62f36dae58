"""SIGKILL at random moments of `driftbridge fit`, each followed by `--resume`.

Each of four runs is killed five times. A moment is uniform over the work that is left after
start-up. The finished run must equal an unbroken one byte for byte.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import heading, row, timed
from driftbridge.data.simulated import branching

RUNS, KILLS = 4, 5


def run(data):
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        branching(400, (0, 2, 4), 0).to_csv(Path(folder, "cells.csv"), index=False)
        line = "-m driftbridge fit cells.csv --time day --steps 1200 "
        line += "--checkpoint-every 0.05 --resume -o"

        def start(name):
            words = [sys.executable, "-u", *line.split(), name]
            return subprocess.Popen(words, cwd=folder, stdout=subprocess.PIPE, text=True)

        def finish(name):
            child = start(name)
            took = timed(child.stdout.readline)[1]  # the report comes once the run is saved
            child.communicate()
            return took, Path(folder, name, "run.json").read_text()

        (whole, expected), kills, same = finish("whole"), 0, 0
        setup = timed(
            lambda: subprocess.run(
                [sys.executable, "-c", "import driftbridge as db; db.fit"], check=True
            )
        )[1]
        for number in range(RUNS):
            for share in np.diff([0, *np.sort(random.uniform(size=KILLS))]):
                child = start(f"cut{number}")
                try:
                    child.wait(setup + share * (whole - setup))
                except subprocess.TimeoutExpired:
                    child.kill()
                    kills += child.wait() < 0
            same += finish(f"cut{number}")[1] == expected
    heading("Resuming", "Kills", "Runs", "The same as an unbroken run")
    row(kills, RUNS, same)
