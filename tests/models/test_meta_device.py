"""Tensors on `meta` hold no numbers and mix with no host tensor, so code that runs there never waits for a GPU."""

import pyro
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pyro_ehr.inference.pair import Pair

from .small import batch_for, build, cohort, parameters, traces


class HostTraffic(TorchDispatchMode):
    """Counts copies from the host, and calls that would wait for a GPU although they pass on `meta`."""

    WAITING = (torch.ops.aten.normal.Tensor_Tensor, torch.ops.aten._linalg_check_errors.default)

    def __init__(self):
        super().__init__()
        self.copies, self.waits = 0, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if any(isinstance(part, torch.Tensor) and part.is_meta for part in tree_leaves(result)):
            self.copies += any(isinstance(part, torch.Tensor) and part.is_cpu and part.dim() for part in args)
        self.waits += [function] * (function in self.WAITING)
        return result


@pytest.fixture(autouse=True)
def no_validation(strict_pyro):
    with pyro.validation_enabled(False):
        yield


def on_meta(kind, **changes):
    # GPyTorch's kernel calls read their inputs, so the Cholesky solver cannot run here.
    changes = {"kernel": "ou"} | changes if kind == "mgpms-paper" else changes
    model, guide = build(kind, **changes)
    return model.to("meta"), guide.to("meta")


def assert_no_traffic_in_the_time_loop(model, run):
    """A longer batch must need no more copies. Returns what `run` gave for it."""
    counts = []
    for stays in (cohort().until(4), cohort()):
        batch = batch_for(model, stays)
        with HostTraffic() as traffic:
            result = run(batch)
        assert traffic.waits == []
        counts.append(traffic.copies)
    assert counts[1] <= counts[0]
    return result


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("vrnn", {}),
        ("vrnn-paper", {}),
        ("mgpms", {}),
        ("mgpms-paper", {}),
        ("mgpms-paper", {"kernel": "matern52", "head": "tcn", "own_times": True}),
        ("mgpms-paper", {"head": "gru"}),
    ],
)
def test_a_training_step(kind, changes):
    model, guide = on_meta(kind, **changes)

    def step(batch):
        model_trace, guide_trace = traces(model, guide, batch)
        (guide_trace.log_prob_sum() - model_trace.log_prob_sum()).backward()

    assert_no_traffic_in_the_time_loop(model, step)
    assert all(parameter.grad.is_meta for parameter in parameters(model, guide).values())


@pytest.mark.parametrize(("query", "site"), [("trajectory", "log_odds"), ("imputation", "knots")])
def test_a_result(kind, query, site):
    pair = Pair(*on_meta(kind))
    # An imputation reads this one flag, outside the time loop.
    pair.core.emission_is_trained = torch.tensor(True)
    pair.run(batch_for(pair.core).asking(query), 2)
    sites = assert_no_traffic_in_the_time_loop(pair.core, lambda batch: pair.run(batch.asking(query), 2))
    assert sites[0][site].is_meta


def test_a_long_stays_noise_is_not_copied_at_every_step():
    pair = Pair(*on_meta("vrnn"))
    batch = batch_for(pair.core, cohort(70)).asking("risk")
    pair.run(batch, 2)
    with HostTraffic() as traffic:
        pair.run(batch, 2)
    assert traffic.copies < 10


@pytest.mark.parametrize("kind", ["vrnn", "mgpms"])
def test_generating_stays(kind):
    model, _ = on_meta(kind)
    traced = pyro.poutine.trace(model)
    trace = assert_no_traffic_in_the_time_loop(model, lambda batch: traced.get_trace(batch.asking("replicate")))
    assert trace.nodes["replicate"]["value"].is_meta


@pytest.mark.parametrize("kernel", ["ou+ou", "matern32"])
def test_the_kalman_smoother_and_its_draws(kernel):
    model, _ = on_meta("mgpms", kernel=kernel)

    def scores(batch):
        rows, columns = model.gp.noise_shape(batch)
        noise = batch.values.new_empty(len(batch), rows, columns + model.gp.features, 2)
        return model.gp.condition(batch).normal_scores(noise)

    assert assert_no_traffic_in_the_time_loop(model, scores).is_meta
