"""Many Well in 32 dimensions, which has 65,536 modes, through `db.Sampler` with its defaults."""

import driftbridge as db
from benchmarks.common import heading, row, seconds, timed
from benchmarks.problems import many_well, many_well_truth


def run(data):
    heading(
        "Many Well",
        "Training",
        "20,000 draws",
        "log Z less the truth",
        "Effective",
        "Worst share, weighted",
        "Unweighted",
    )
    sampler, trained = timed(lambda: db.Sampler(many_well, 32, seed=1))
    draws, drawn = timed(lambda: sampler.sample(20_000, seed=1))
    (log_z, share), deeper = many_well_truth(32), (draws.x[:, ::2] > 0).double()
    errors = (
        f"{(found - share).abs().max():.3f}" for found in (draws.weights @ deeper, deeper.mean(0))
    )
    row(
        seconds(trained),
        seconds(drawn),
        f"{draws.log_z - log_z:+.3f} ± {draws.log_z_stderr:.3f}",
        f"{draws.ess / 20_000:.0%}",
        *errors,
    )
