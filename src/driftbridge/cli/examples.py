"""The demo's data, and the commands that it runs on them."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

from driftbridge.data.output import write
from driftbridge.files import check_writable

DAYS = (0, 1, 2, 4, 7)


def branching(cells: int, days: tuple[int, ...], seed: int) -> pd.DataFrame:
    """Simulated snapshots of cells that mature and commit to one of two fates, new cells each day.

    Maturity rises steadily. Fate diffuses in a well that splits in two as the cell matures.
    """
    random, step, frames = np.random.default_rng(seed), 0.01, []
    for day in days:
        maturity, fate = random.normal(0, 0.25, (2, cells))
        for _ in range(round(day / step)):
            kicks = random.normal(0, step**0.5, (2, cells))
            fate += (0.6 * (maturity - 0.8) * fate - 0.6 * fate**3) * step + 0.25 * kicks[0]
            maturity += 0.6 * step + 0.12 * kicks[1]
        ids = [f"d{day}-{seed}-{k}" for k in range(cells)]
        kind = np.select([maturity < 1, fate > 0], ["stem", "upper"], "lower")
        columns = {"cell": ids, "day": day, "maturity": maturity, "fate": fate, "type": kind}
        frames.append(pd.DataFrame(columns))
    return pd.concat(frames).round(4)


def prepare(folder: Path) -> list[tuple[str, list[str]]]:
    """Write the data into `folder`, and return each command with a remark on it."""
    check_writable(folder)

    def at(name: str) -> str:
        return str(folder / name)

    course, late, digits = at("simulated_course.csv"), at("simulated_day7.csv"), at("digits.npy")
    write(branching(1500, DAYS, seed=0), Path(course))
    write(branching(200, DAYS[-1:], seed=1), Path(late))
    write(load_digits().images, Path(digits))
    run, flow, seed = at("course"), at("digits"), ["--seed", "0"]
    return [
        (
            "A simulated time course: cells on five days, branching to two fates.",
            ["fit", course, "--time", "day", "-o", run],
        ),
        (
            "Cells on day 3, which was never observed.",
            ["sample", run, "--at", "3", "-n", "1000", *seed, "-o", at("day3.csv")],
        ),
        (
            "Where new simulated cells of day 7 were on day 2.",
            ["transport", run, late, "--stop", "2", *seed, "-o", at("origins.csv")],
        ),
        (
            "What each type of day 2 becomes.",
            ["transitions", run, "--by", "type", "--start", "2"],
        ),
        (
            "A flow from noise to scikit-learn's 1,797 real handwritten digits.",
            ["fit", digits, "-o", flow],
        ),
        ("New digits.", ["sample", flow, "-n", "100", *seed, "-o", at("new_digits.npy")]),
    ]
