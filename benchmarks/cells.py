"""A sparse h5ad file of 200,000 simulated cells × 2,000 genes, through the command line."""

import tempfile
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import scipy.sparse

from benchmarks.common import command, heading, row, seconds
from driftbridge.data.simulated import DAYS, branching

CELLS, GENES = 200_000, 2000


def write(path):
    """Counts driven by the demo's branching process and by eight programmes that are only noise."""
    random, obs = np.random.default_rng(0), branching(CELLS // len(DAYS), DAYS, 0).set_index("cell")
    hidden = np.c_[obs.pop("maturity") - 2, obs.pop("fate"), random.normal(0, 0.5, (CELLS, 8))]
    loadings, levels = random.normal(0, 0.25, (10, GENES)), random.normal(-2.8, 1, GENES)
    blocks = (random.poisson(np.exp(z @ loadings + levels)) for z in np.split(hidden, 40))
    counts = scipy.sparse.vstack([scipy.sparse.csr_matrix(x, dtype=np.float32) for x in blocks])
    genes = pd.DataFrame(index=[f"g{k}" for k in range(GENES)])
    anndata.AnnData(counts, obs, genes).write_h5ad(path)
    anndata.AnnData(counts[:2000], obs[:2000], genes).write_h5ad(path.with_name("some.h5ad"))
    return counts.nnz / CELLS / GENES


def run(data):
    with tempfile.TemporaryDirectory() as folder:
        heading(
            f"{write(Path(folder) / 'cells.h5ad'):.0%} of entries filled",
            "Command",
            "Time",
            "Peak memory",
        )
        for line in (
            "fit cells.h5ad --time day -o run",
            "annotate run cells.h5ad -o more.h5ad",
            "fates run some.h5ad -o fates.csv",
        ):
            took, peak = command(["-m", "driftbridge", *line.split()], folder)
            row(f"`driftbridge {line}`", seconds(took), f"{peak:.2f} GB")
