"""Ten times the rows, twice over, through the one-call interface. Four clusters in 10-D."""

import warnings

import driftbridge as db
from benchmarks.common import clusters, heading, row, seconds, timed

COUNTS = (2000, 20_000, 200_000)


def run(data):
    warnings.simplefilter("ignore", db.DriftbridgeWarning)
    heading("Ten times the rows", "Work", *(f"{n:,}" for n in COUNTS))
    sets = {n: clusters(n, n, 10) for n in COUNTS}
    flow, bridge = db.fit(sets[2000][1], seed=0), db.fit(*sets[2000], method="neural", seed=0)
    for name, work in {
        "`fit`, a flow": lambda x, y: db.fit(y, seed=0),
        "`fit`, a bridge": lambda x, y: db.fit(x, y, seed=0),
        "`sample`, a flow": lambda x, y: flow.sample(len(x), seed=0),
        "`transport`, a neural bridge": lambda x, y: bridge.transport(x, seed=0),
        "`score`, exact, on a tenth of the rows": lambda x, y: flow.log_prob(y[::10]),
    }.items():
        row(name, *(seconds(timed(lambda n=n, work=work: work(*sets[n]))[1]) for n in COUNTS))
