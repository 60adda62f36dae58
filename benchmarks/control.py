"""`solvers.control` with a network, on plain functions.

The error is E∫|u − u*|² over E∫|u*|² on optimal paths.
"""

import driftbridge as db
from benchmarks.common import heading, row, seconds, timed
from benchmarks.problems import double_well, linear, quadratic, relative_error

TASKS = {
    "Quadratic, easy, d = 20": lambda: quadratic(0.2, 0.2, 0.1),
    "Quadratic, hard, d = 20": lambda: quadratic(1, 1, 0.5),
    "Linear, d = 10": linear,
    "Double well, d = 10": double_well,
}


def run(data):
    heading("Control", "Problem", "Error", "Time", "log Z less the truth")
    for name, make in TASKS.items():
        task, method = make(), None if "well" in name else "neural"
        steer, took = timed(
            lambda task=task, method=method: db.solvers.control(*task[:3], method=method, seed=0)
        )
        found = db.feynman_kac(*task[:3], control=steer, n=4000, seed=0)
        row(
            name,
            f"{relative_error(task, steer.control):.3%}",
            seconds(took),
            f"{found.log_value - task.log_z:+.4f} ± {found.log_stderr:.4f}",
        )
