"""Speed beside PyPOTS and stock GPyTorch, on 48 hourly steps of 35 features. Run it on an idle machine.

python benchmarks/speed.py [steps | draws | predict | impute | monitor]
"""

import itertools
import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd
import peers
import pyro
import torch
from harness import MODELS, build, challenge, seconds, show, side_by_side
from pyro.infer import SVI, TraceMeanField_ELBO

from pyro_ehr.inference import Posterior, fit


def against(title, times, peer, per=1):
    show(title, {name: {"ms": 1000 * time / per, "x peer": times[peer] / time} for name, time in times.items()}, 2)


def stays(count, cohort=None):
    cohort = cohort or challenge("a")
    return cohort.select(cohort.stays[:count])


def svi_step(model, guide, cohort, batch_size=64):
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 1e-3}), TraceMeanField_ELBO())
    batch = next(model.batches(cohort, batch_size))
    return lambda: svi.step(batch)


def steps_of_fit(model, guide, cohort, device, batch_size=64):
    """Seconds per step of the recurrence's stage as `fit` itself records them, the making of batches included."""
    history = fit(
        model, guide, cohort, epochs=1, batch_size=batch_size, validation=0, device=device, progress=False
    ).history
    return history.set_index("stage").loc["vrnn", "seconds"] / -(-len(cohort) // batch_size)


def steps(cohort=None, device="cpu"):
    cohort = stays(512, cohort)
    presets = {"paper": {"preset": "paper"}, "default": {}}
    inputs = peers.arrays(cohort)[0]
    works = {"BRITS": peers.brits_step(inputs, device)}
    for name, settings in presets.items():
        pair = [part.to(device) for part in build("VRNN", cohort, **settings)]
        works[f"VRNN {name}, SVI.step"] = svi_step(*pair, cohort)
    pairs, rounds = {name: build("VRNN", cohort, **settings) for name, settings in presets.items()}, []
    for _ in range(3):
        in_fit = {f"VRNN {name}, fit": steps_of_fit(*pair, cohort, device) for name, pair in pairs.items()}
        one, two = (
            seconds(partial(peers.brits(device=device, epochs=n).fit, inputs)) * 64 / len(cohort) for n in (1, 2)
        )
        in_fit |= {"BRITS, a fit of one epoch": one, "BRITS, each later epoch": two - one}
        rounds.append(side_by_side(works, 4) | in_fit)
    times = pd.DataFrame(rounds).median()
    peer = times.filter(like="BRITS")
    ratios = {name: {"ms": 1000 * time, **(peer / time).add_prefix("x ")} for name, time in times.items()}
    show("One training step of 64 stays", ratios, 2)


def draws(cohort=None, device="cpu"):
    cohort = stays(256, cohort)
    for kernel in ("ou", "se"):
        model = build("MGP-MS", cohort.with_labels(None), kernel=kernel)[0].to(device)
        gp, batch = model.gp, model.place(model.grid(cohort).batch(np.arange(32)))

        def ours(gp=gp, batch=batch):
            noise = torch.randn(20, len(batch), *gp.noise_shape(batch), device=device)
            loss = gp.condition(batch).draws(noise, causal=True).square().sum()
            loss.backward()
            return loss.item()

        def stock(gp=gp, batch=batch, turn=itertools.count()):  # noqa: B008
            with warnings.catch_warnings(action="ignore"):
                loss = peers.exact_gp_draws(gp, batch, next(turn), 20).square().sum()
            loss.backward()
            return loss.item()

        times = side_by_side({"ExactGP": stock, "ours": ours}, 5)
        against(f"20 draws, forward and backward, per stay: {kernel}", times | {"ours": times["ours"] / 32}, "ExactGP")


def predict(cohort=None, device="cpu"):
    cohort = stays(1024, cohort)
    peer, inputs = peers.brits(device=device, batch_size=peers.PREDICTION_BATCH), peers.arrays(cohort)[0]
    works = {"BRITS": lambda: peer.predict({"X": inputs["X"]})}
    for kind in MODELS:
        posterior = Posterior(*(part.to(device) for part in build(kind, cohort)))
        works[kind] = lambda posterior=posterior: posterior.predict(cohort)
    against("predict, per stay", side_by_side(works, 9), "BRITS", len(cohort))


def impute():
    cohort, peer = stays(256), peers.csdi()
    one = {"X": peers.arrays(cohort)[0]["X"][:1]}
    # CSDI draws one after another, and 100 draws of one stay take it many minutes.
    times = {"CSDI, 50 x its time for 2 draws": 50 * seconds(lambda: peer.predict(one, n_sampling_times=2))}
    for kind in MODELS:
        posterior = Posterior(*build(kind, cohort))
        times[kind] = seconds(lambda posterior=posterior: posterior.impute(stays(64), draws=100)) / 64
    against("100 imputation draws, per stay", times, next(iter(times)))


def monitor():
    stay, rows = stays(1), {}
    frame = stay.to_frame()
    hourly = [
        dict(zip(part["feature"], part["value"], strict=True)) for _, part in frame.groupby(np.ceil(frame["time"]))
    ]
    for kind in MODELS:
        posterior = Posterior(*build(kind, stays(256)))
        live = posterior.monitor(stay.static.iloc[0].to_dict())
        times = [seconds(partial(live.update, hour + 1, hourly[hour % len(hourly)])) for hour in range(480)]
        again = side_by_side({"again": lambda posterior=posterior: posterior.predict(stay)}, 9)["again"]
        rows[kind] = {
            "update at 48 h": np.median(times[24:48]),
            "at 480 h": np.median(times[-24:]),
            "whole stay": again,
        }
    show("One stay, ms", {kind: {name: 1000 * time for name, time in row.items()} for kind, row in rows.items()}, 2)


if __name__ == "__main__":
    print(f"{torch.get_num_threads()} threads")
    tables = {table.__name__: table for table in (steps, draws, predict, impute, monitor)}
    for name in sys.argv[1:] or tables:
        tables[name]()
