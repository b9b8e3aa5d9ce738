"""The VRNN paper's tables with preset="paper", on PhysioNet 2012 set A.

python benchmarks/paper_vrnn.py [--folds 5] [VARIANT ...]
"""

import argparse
from functools import partial

from harness import cached, show, trained
from masked_folds import SHARES, fold, hiding, summary
from scipy.special import ndtri

PAPER = {"preset": "paper"}
VARIANTS = {
    "paper": PAPER,
    "plain-GRU": PAPER | {"uncertainty_gate": False},
    "VAE": PAPER | {"latent": "vae"},
    "VAE-plain-GRU": PAPER | {"latent": "vae", "uncertainty_gate": False},
    "cross-entropy": PAPER | {"focal_exponent": 0.0},
    "full-attention": PAPER | {"attention": "full"},
    "one-direction": PAPER | {"directions": 1},
    "imputation-only": PAPER,
    "default": {},
}


def one_fold(variant, number):
    split = fold(number)
    # The paper's Table II comes from a model that never saw the outcome.
    train, validation = (part.with_labels(None) if variant == "imputation-only" else part for part in split[:2])
    posterior = trained(f"paper-{variant}", "VRNN", train, number, VARIANTS[variant], validation=validation)
    main = posterior.history.query("stage == 'vrnn'").set_index("epoch")
    row = {"epochs": len(main), "best epoch": main["validation_loss"].idxmin()}
    for share in SHARES:
        shown = hiding(split.test, share)
        filled = posterior.impute(shown)
        deviation = (filled["high"] - filled["low"]).to_numpy() / (2 * ndtri(0.95)) / split.spread()
        risk = posterior.predict(shown)["risk"].to_numpy() if posterior.model.predicts_risk else None
        row |= split.scores(share, risk, split.on_scale(filled["value"].to_numpy()), deviation)
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("variants", nargs="*", default=["paper"], help=f"of {list(VARIANTS)}")
    options = parser.parse_args()
    runs = {
        variant: [cached(f"paper-{variant}-{k}", partial(one_fold, variant, k)) for k in range(options.folds)]
        for variant in options.variants
    }
    show(f"Mean of {options.folds} of 5 folds", {variant: summary(rows) for variant, rows in runs.items()})
