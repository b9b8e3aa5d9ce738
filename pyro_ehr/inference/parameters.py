"""A model's parameters under readable names, as variables of ArviZ's `posterior` group."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from pyro_ehr.data import Cohort
from pyro_ehr.data.batch import Batch
from pyro_ehr.data.grid import Grid
from pyro_ehr.data.ranges import Range
from pyro_ehr.data.schema import Schema
from pyro_ehr.inference import risk
from pyro_ehr.inference.checks import Groups
from pyro_ehr.inference.pair import Pair
from pyro_ehr.models import MGPMS, Model
from pyro_ehr.models.additive import Additive, drift
from pyro_ehr.nn.summaries import Inputs

POINTS, MOST_STAYS = 24, 256
# Of the made-up records, the first is typical, the next two are low and high, and the curve's follow.
LOW, HIGH, CURVE = 1, 2, slice(3, 3 + POINTS)
SAMPLE = ("chain", "draw")


class Source(NamedTuple):
    """An input, its places among `Additive.sources`, and what it holds in each made-up record (None if unlearned)."""

    kind: str
    name: str
    places: list[int]
    held: NDArray | None


def drawn(pair: Pair, cohort: Cohort, draws: int) -> Groups:
    """What `Posterior.parameters` describes, for a conformed cohort."""
    model, found = pair.core, xr.Dataset()
    with pair.evaluating():
        if model.additives:
            by_id = cohort.stays[np.argsort(cohort.stays.astype(str))]
            sample = model.grid(cohort.select(np.random.default_rng(0).permutation(by_id)[:MOST_STAYS]))
            found, *others = (_of_additive(pair, additive, sample, draws) for additive in model.additives)
            if model.hazard:
                kinds, varying = pd.Index(list(model.schema.onsets), name="event"), _with_draws(found)
                found = xr.concat([found, *others], kinds, data_vars=varying).transpose(*SAMPLE, ...)
        # The VRNN's GP is matched to moments and only ties imputed cells together, so it describes nothing learned.
        if isinstance(model, MGPMS):
            found = found.merge(_of_gp(model).expand_dims(chain=1, draw=draws))
    return _grouped(found.assign_coords(chain=[0], draw=np.arange(draws)))


def by_fold(folds: Sequence[xr.DataTree]) -> Groups:
    """From each fold's checks, the parameters that all have, along `fold`."""
    parts = []
    for tree in folds:
        part = tree["posterior"].to_dataset().merge(tree["constant_data"].to_dataset(), compat="override")
        part = part.drop_dims(["cell", "case"], errors="ignore")
        if "contrast" in part.dims:
            # Each fold has low, typical and high values of its own, so its labels cannot be shared.
            part = part.rename(contrast="compared").swap_dims(compared="question").rename(question="contrast")
        parts.append(part.reset_coords())
    shared = [name for name in parts[0].data_vars if all(name in part for part in parts)]
    numbers = pd.Index(np.arange(len(folds)) + 1, name="fold")
    joined = xr.concat([part[shared] for part in parts], numbers, join="inner")
    return _grouped(joined.transpose(*SAMPLE, ..., missing_dims="ignore"))


def _grouped(found: xr.Dataset) -> Groups:
    """What describes the draws lies apart from them: as coordinates, it would break ArviZ's joint summaries."""
    draws = _with_draws(found)
    return {"posterior": found[draws], "constant_data": found[[name for name in found if name not in draws]]}


def _with_draws(found: xr.Dataset) -> list[Hashable]:
    return [name for name, variable in found.items() if "draw" in variable.dims]


def _of_additive(pair: Pair, additive: Additive, grid: Grid, draws: int) -> xr.Dataset:
    model, schema, inputs = pair.core, grid.schema, []
    assert model.summaries
    one = pair.asking(grid.batch(np.arange(1)), "risk")
    effects = pair.run(one, draws)[0][additive.site].reshape(-1, len(additive.base)).expand(draws, -1)
    for _, batch in risk.batches(pair, grid, "risk"):
        inputs.append(model.summaries(batch, batch.last[:, None], estimate := model.estimate(batch)))
    sources = _sources(schema)
    made_up = _made_up(one, grid, sources)
    # The model's estimate of a value that is held is that value. Its uncertainty is the same in each, and cancels.
    estimate = estimate and (made_up.values, torch.zeros_like(made_up.values))
    held = _terms(model, additive, model.summaries(made_up, made_up.last[:, None], estimate))
    real = torch.cat([_terms(model, additive, part) for part in inputs])

    names = [source.name for source in sources]
    relevance, changes = {}, {}
    for source in sources:
        if source.held is not None:
            label = source.name if names.count(source.name) == 1 else f"{source.name} ({source.kind})"
            own = torch.isin(additive.groups[0], additive.groups.new_tensor(source.places))
            relevance[label] = (effects[:, own] @ real[:, own].mT).std(-1, correction=0).cpu().numpy()
            changes[label] = source, (effects[:, own] @ (held[:, own] - held[0, own]).mT).cpu().numpy()
    spread = xr.DataArray(np.stack([*relevance.values()], -1)[None], {"source": [*relevance]}, (*SAMPLE, "source"))
    return xr.merge([spread.rename("relevance"), _contrasts(changes), _curves(changes, schema)])


def _terms(model: Model, additive: Additive, inputs: Inputs) -> Tensor:
    """[stay, weight] what each entry of "effects" multiplies at the one step of `inputs`."""
    columns = additive.columns(inputs)[:, 0]
    return torch.cat([columns, columns * (0 if model.hazard else drift(inputs))], -1) * additive.scales()


def _sources(schema: Schema) -> list[Source]:
    records = max([CURVE.stop, *map(len, schema.categorical.values())])
    numeric, first = len(schema.numeric), len(schema.features)
    sources = [
        Source("feature", name, [place], _numbers(schema.feature_ranges.get(name), records))
        for place, name in enumerate(schema.features)
    ]
    # The columns are those of `Schema.static_columns`.
    for place, name in enumerate(schema.numeric, first):
        held = _numbers(schema.static_ranges.get(name), records)
        sources.append(Source("covariate", name, [place, place + numeric], held))
    first += 2 * numeric
    for name, levels in schema.categorical.items():
        held = np.resize(np.array(levels, object), records) if levels else None
        sources.append(Source("covariate", name, list(range(first, first := first + len(levels))), held))
    given = np.resize(np.array(["not given", "given"], object), records)
    return sources + [Source("treatment", name, [place], given) for place, name in enumerate(schema.treatments, first)]


def _numbers(known: Range | None, records: int) -> NDArray | None:
    """A series' value in each made-up record. The first three are rounded, so that a label tells them exactly."""
    if known is None or known.high <= known.low:
        return None
    # Most stays have a rare flag's typical value, so only the range's end shows the other.
    low = known.usual_low if known.usual_low < known.middle else known.low
    high = known.usual_high if known.usual_high > known.middle else known.high
    nearer = min(gap for gap in (known.middle - low, high - known.middle) if gap > 0)
    named = np.round([known.middle, low, high], 1 - int(np.floor(np.log10(nearer))))
    # The middles of even stretches: an end may be the typical value, and ArviZ cannot summarise a constant.
    reach = max(known.low, 2 * low - known.middle), min(known.high, 2 * high - known.middle)
    return np.resize(np.r_[named + 0.0, np.linspace(*reach, 2 * POINTS + 1)[1::2]], records)


def _made_up(like: Batch, grid: Grid, sources: list[Source]) -> Batch:
    """Records of the usual length whose inputs hold steady, measured and given as often as in stays that had them.

    The expert is additive, so one record can try a value of every input at once.
    """
    schema = grid.schema
    held = {
        kind: pd.DataFrame({one.name: one.held for one in sources if one.kind == kind and one.held is not None})
        for kind in ("feature", "covariate", "treatment")
    }
    records = range(max(map(len, held.values())))
    values = held["feature"].reindex(records, columns=schema.features).to_numpy(float)
    given = held["treatment"].reindex(records).to_numpy() == "given"

    def steady(by_record: NDArray) -> Tensor:
        return like.values.new_tensor(by_record)[:, None].expand(len(records), schema.usual_steps, -1)

    def usual_rate(by_step: NDArray) -> NDArray:
        totals = np.add.reduceat(by_step, grid.steps.starts, dtype=float)
        return np.maximum(totals.sum(0) / (grid.lengths @ (totals > 0)).clip(1), 1 / schema.usual_steps)

    return replace(
        like,
        values=steady(np.nan_to_num(schema.scaling.to_model(values))),
        mask=steady(np.ones(values.shape)).bool(),
        counts=steady(usual_rate(grid.counts)[None]),
        treatments=steady(given * usual_rate(grid.treatments)),
        static=like.static.new_tensor(schema.encode_static(held["covariate"].reindex(records))),
        valid=like.valid.new_ones(len(records), schema.usual_steps),
    )


def _contrasts(changes: dict[str, tuple[Source, NDArray]]) -> xr.Dataset:
    """From each source's change [draw, record] in the log odds."""
    found = []
    for label, (source, change) in changes.items():
        assert source.held is not None
        held = source.held
        if held.dtype == object:
            for record in range(1, len(set(held))):
                found.append((text := f"{label} {held[record]} vs {held[0]}", text, change[:, record]))
            continue
        for record, side in [(LOW, "low"), (HIGH, "high")]:
            if held[record] != held[0]:
                found.append((f"{label} {held[record]:.10g} vs {held[0]:.10g}", f"{label} {side}", change[:, record]))
    if not found:
        return xr.Dataset()
    contrasts, questions, effects = map(list, zip(*found, strict=True))
    variables = {"effect": ((*SAMPLE, "contrast"), np.stack(effects, -1)[None]), "question": ("contrast", questions)}
    return xr.Dataset(variables, {"contrast": contrasts})


def _curves(changes: dict[str, tuple[Source, NDArray]], schema: Schema) -> xr.Dataset:
    found = [
        (label, source.held, schema.units.get(source.name, "") if source.kind == "feature" else "", change[:, CURVE])
        for label, (source, change) in changes.items()
        if source.held is not None and source.held.dtype != object
    ]
    if not found:
        return xr.Dataset()
    labels, held, units, curves = map(list, zip(*found, strict=True))
    variables: dict[str, Any] = {
        "effect_curve": ((*SAMPLE, "curve", "point"), np.stack(curves, 1)[None]),
        "held": (("curve", "point"), np.array(held)[:, CURVE]),
        "typical": ("curve", np.array(held)[:, 0]),
        "unit": ("curve", units),
    }
    variables |= {} if schema.onsets else {"event_rate": schema.event_rate}
    return xr.Dataset(variables, {"curve": labels, "point": np.arange(POINTS)})


def _of_gp(model: Model) -> xr.Dataset:
    gp, learned = model.gp, np.flatnonzero(model.schema.scaling.learned)
    names = np.array(model.schema.features)[learned]
    first, second = np.triu_indices(len(learned), 1)
    # A user's kernel may be a sum or a product of several, or have no length scale.
    hours = [scale.item() for k in gp.time_kernels.modules() if (scale := getattr(k, "lengthscale", None)) is not None]
    variables = {
        "length_scale": ("component", np.arange(len(hours)) + 1, np.array(hours)),
        "noise": ("series", names, gp.likelihood.noise.sqrt().cpu().numpy()[learned]),
        "correlation": (
            "pair",
            [f"{one} & {other}" for one, other in zip(names[first], names[second], strict=True)],
            gp.feature_correlation().cpu().numpy()[learned[first], learned[second]],
        ),
    }
    return xr.Dataset(
        {
            name: xr.DataArray(values, {dim: labels}, dim, attrs={"estimate": "point"})
            for name, (dim, labels, values) in variables.items()
            if len(values)
        }
    )
