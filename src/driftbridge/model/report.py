"""What a fit chose, and how well it matches each observed marginal."""

import textwrap
from typing import Any

import torch
from torch import Generator, Tensor

from driftbridge import checks
from driftbridge.data.snapshots import Snapshots
from driftbridge.errors import InputError
from driftbridge.metrics import energy_distance, energy_floor
from driftbridge.numerics.linalg import centred
from driftbridge.process import Process

SCORED = 1000
"""Rows of each snapshot that are scored and drawn."""

Arrivals = dict[float, tuple[float, Tensor, Tensor]]


class Report(dict[str, Any]):
    """A dictionary of plain values that prints as a summary."""

    def settings(self) -> str:
        """What was fitted, what was chosen and why."""
        names = f": {checks.listing(self['columns'], 8)}" if self["columns"] else ""
        lines = [
            f"A {self['kind']} on {sum(self['rows']):,} rows, by the {self['method']} method, "
            f"seed {self['seed']}",
            f"Features  {self['features']:,}{names}",
        ]
        if self["image"]:
            lines[-1] = "Images    {} channel(s), {} × {} pixels".format(*self["image"])
        if self.get("embedding"):
            lines[-1] = f"Features  {self['features']:,}: {self['embedding']}"
        if labels := self["labels"]:
            lines.append(
                f"Labels    {labels if isinstance(labels, str) else checks.listing(labels)}"
            )
        if self["left_out"]:
            reasons = (f"{name!r} ({reason})" for name, reason in self["left_out"].items())
            lines.append(f"Left out  {', '.join(reasons)}")
        if self.get("kept"):
            lines.append(f"Kept      {checks.listing(self['kept'])}, for fates")
        if self["kind"] == "time course":
            lines.append(f"Times     {self['clock']}")
        if "sigma" in self:
            lines.append(f"Sigma     {self['sigma']:.4g}, {self['sigma_reason']}")
        for name in ("shape", "pull", "growth"):
            if self.get("trials") or self.get(f"{name}_reason") == "as given":
                value = {True: "estimated", False: "none"}.get(self[name], self[name])
                lines.append(f"{name.capitalize():<10}{value}, {self[f'{name}_reason']}")
        times = self["times"] if len(self["times"]) > 1 else [0, 1]
        for index, span in enumerate(self["spans"]):
            rows = self["rows"][index : index + 2]
            lines.append(
                f"{times[index]:g} to {times[index + 1]:g}".ljust(9) + " " + _span(span, rows)
            )
            lines += textwrap.wrap(
                span.get("reason", ""), 96, initial_indent=" " * 10, subsequent_indent=" " * 10
            )
        return "\n".join(lines + [f"Note: {note}" for note in self["notes"]])

    def __str__(self) -> str:
        lines = [
            self.settings(),
            "",
            "Energy distance to the data, in standard deviations. 'Unmoved' is where the paths",
            "began; 'floor' is what a fresh sample of the true distribution would score.",
            "'Column' is the 1-Wasserstein distance in the column that fits worst.",
            f"{'time':>10}{'from':>10}{'rows':>10}{'unmoved':>10}{'model':>10}{'floor':>10}"
            f"{'column':>10}",
        ]
        for score, rows in zip(self["marginals"], self["rows"], strict=True):
            figures = "".join(
                f"{score[key]:>10.4f}" for key in ("unmoved", "distance", "floor", "column")
            )
            verdict = "matched" if score["matched"] else "NOT matched"
            lines.append(f"{score['time']:>10g}{score['from']:>10g}{rows:>10,}{figures}  {verdict}")
        return "\n".join(lines)

    __repr__ = __str__


def _span(span: dict[str, Any], rows: list[int]) -> str:
    parts = []
    if span.get("solver") == "mixture":
        sizes = ("{components} {covariance}".format(**span[way]) for way in ("forward", "backward"))
        parts.append("mixtures of {} components forward and {} backward".format(*sizes))
    if span.get("solver") == "grid":
        parts.append(f"a grid of {' × '.join(map(str, span['shape']))} (error {span['error']:.0e})")
    if span.get("start") == "mixture":
        parts.append("paired by a mixture")
    if plan := span.get("plan"):
        whole = (
            "all rows"
            if plan["rows"] == rows
            else "a subsample of {:,} × {:,}".format(*plan["rows"])
        )
        parts.append(f"paired {whole} (error {plan['error']:.0e})")
    if training := span.get("training"):
        parts.append(f"trained {training['steps']:,} steps")
        if not training["held_out_rows"]:
            parts.append("too few rows to check for overfitting")
        elif training["kept"] < training["steps"]:
            parts.append(f"kept step {training['kept']:,}, the best on held-out rows")
    if rounds := span.get("rounds"):
        moved = f"the last moved the pairs' correlation by {rounds[-1]['moved']:+.3f}"
        parts.append(f"{len(rounds)} round(s), {moved}")
    parts += [
        f"then {span[phase]['steps']:,} for {phase}"
        for phase in ("jumps", "reflow")
        if phase in span
    ]
    return "; ".join(parts) or "closed form"


def arrivals(
    process: Process,
    observed: dict[float, Tensor],
    generator: Generator,
    n: int = SCORED,
    contexts: dict[float, Tensor] | None = None,
) -> Arrivals:
    """For each observed time: the time that the model's rows came from, and their two positions.

    They come from the time before, or backward from the second snapshot to the first.
    """
    found = {}
    for t in observed:
        if t not in process.times or (t == process.times[0] and process.times[1] not in observed):
            raise InputError(f"Give data at the times {process.times}, or at all but the first.")
        index = process.times.index(t)
        start = process.times[index - 1 if index else 1]
        source, bound = process.sources[index - 1] if index else None, process
        if contexts is not None:  # those of the rows to be matched, or for a first time, its own
            context = contexts[t if index else start]
            bound = process.given(context[torch.arange(n) % len(context)] if index else context)
            source = bound.sources[index - 1] if index else None
        x = observed[start] if source is None else source.sample(n, generator)
        found[t] = start, x, bound.transport(x, start, t, seed=generator)
    return found


def score_marginals(observed: dict[float, Tensor], arrived: Arrivals) -> list[dict[str, Any]]:
    """The energy distance at each observed time, with columns standardised so that all count."""
    pooled = torch.cat(list(observed.values()))
    variances = centred(pooled).square().mean(0)
    scale = (
        variances if pooled.ndim == 2 else variances.mean().expand_as(variances)
    ).sqrt()  # pixels share one
    scale = (
        torch.where(scale > 1e-12 * pooled.flatten(1).abs().amax(0), scale, torch.inf)
        * len(scale) ** 0.5
    )
    scores = []
    for t, (start, before, after) in arrived.items():
        data, before, after = (x.flatten(1) / scale for x in (observed[t], before, after))
        distance = energy_distance(after, data)
        independent = min(len(after), len(observed.get(start, after)))
        floor = energy_floor(data, independent)
        # Among many columns, the energy distance overlooks one with the wrong shape.
        levels = (torch.arange(SCORED) + 0.5) / SCORED
        ours, theirs = (x.sort(0).values[(levels * len(x)).long()] for x in (after, data))
        # A column that is nearly always one value has no shape for a smooth model to match.
        shaped = (theirs == theirs[SCORED // 2]).double().mean(0) < 0.9
        column = float(((ours - theirs).abs().mean(0) * shaped).max()) * len(scale) ** 0.5
        chance = (1 / len(data) + 1 / independent) ** 0.5
        scores.append(
            {
                "time": t,
                "from": start,
                "unmoved": energy_distance(before, data),
                "distance": distance,
                "floor": floor,
                "column": column,
                # 0.02 is the distance that a shift by a fifth of a deviation makes.
                "matched": distance <= 3 * floor + 0.02 and column <= 3 * chance + 0.2,
            }
        )
    return scores


def notes_on(snapshots: Snapshots) -> list[str]:
    """Properties of the data that shaped the fit, and that a user might not expect."""
    schema, notes = snapshots.schema, []
    names: list[Any] = schema.columns or list[Any](range(len(schema.constants)))
    if fixed := [
        name for name, nan in zip(names, schema.constants.isnan(), strict=True) if not nan
    ]:
        notes.append(f"constant columns stay constant: {checks.listing(fixed, 6)}.")
    if len(snapshots.clouds) == 1:
        return notes
    variances = torch.stack([centred(x).square().mean(0) for x in snapshots.clouds]).sum(0)
    if (
        len(snapshots.clouds) > 1
        and len(variances) > 1
        and variances.max() > 0.99 * variances.sum()
    ):
        notes.append(
            f"column {names[int(schema.active[variances.argmax()])]!r} holds over 99% of the "
            "variance, so it alone decides which rows pair. If that is only its unit, rescale it."
        )
    return notes
