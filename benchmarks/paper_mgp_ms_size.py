"""MGP-MS at its paper's full size, for a few steps on one batch of the ventilation task, to show that it trains."""

import pyro
from harness import build, cached, challenge, ranking, show
from pyro.infer import SVI, TraceMeanField_ELBO

from pyro_ehr.inference import Posterior

STAYS, STEPS = 20, 15


def losses():
    train = challenge("a", "ventilation")
    few = train.split(STAYS / len(train))[1]
    pyro.set_rng_seed(0)
    model, guide = build("MGP-MS", train, preset="paper")
    print(f"{sum(parameter.numel() for parameter in model.parameters()):,} parameters, {len(few)} stays")
    svi, rows = SVI(model, guide, pyro.optim.Adam({"lr": 3e-4}), TraceMeanField_ELBO()), {}
    batch = next(model.batches(few, len(few)))
    for step in range(STEPS + 1):
        if step % 5 == 0:
            risk = Posterior(model, guide).predict(few)["risk"].to_numpy()
            rows[step] = {"loss per stay": svi.evaluate_loss(batch) / len(train)} | ranking(few.labels, risk)
        if step < STEPS:
            svi.step(batch)
    return rows


if __name__ == "__main__":
    show("On the batch itself, by step", cached("paper-full-size", losses))
