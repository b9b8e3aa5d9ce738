"""The VRNN paper's baselines, on the stays and hidden cells of paper_vrnn.py.

python benchmarks/paper_vrnn_baselines.py [--folds 5] [METHOD ...]
"""

import argparse
import copy
from functools import partial

import numpy as np
import pandas as pd
import peers
import torch
from harness import cached, show
from masked_folds import SHARES, fold, grid, hiding, summary
from sklearn.impute import KNNImputer
from torch import nn

# The epochs and patience of the paper's preset. PyPOTS's slower networks get less of both.
EPOCHS, PATIENCE = 80, 20
IMPUTER_EPOCHS, PYPOTS_PATIENCE = 40, 5
SIZES = {
    "n_steps": 48,
    "n_features": 35,
    "batch_size": 64,
    "epochs": EPOCHS,
    "patience": PYPOTS_PATIENCE,
    "device": "cpu",
}
SAITS = {"n_layers": 2, "d_model": 64, "n_heads": 4, "d_k": 16, "d_v": 16, "d_ffn": 128, "dropout": 0.1}


def inputs(split, cohort):
    return {"X": split.on_scale(grid(cohort)).astype(np.float32), "y": cohort.labels.to_numpy(int)}


def zero(_):
    return np.nan_to_num


def stay_mean(_):
    """A stay's own mean of the feature; on this scale the cohort's mean is the zero above."""
    return lambda x: np.where(np.isnan(x), np.ma.masked_invalid(x).mean(1, keepdims=True).filled(0), x)


def carry_forward(_):
    return lambda x: np.stack([pd.DataFrame(stay).ffill().fillna(0) for stay in x])


def nearest_neighbours(_):
    """From the most alike hours of the same stay, which does far better than from those of other stays."""
    return lambda x: np.stack([KNNImputer(keep_empty_features=True).fit_transform(stay) for stay in x])


def pypots_imputer(model, split, low=0, span=1, **options):
    """It sees (x - low) / span."""
    train, checked, truth = (
        (inputs(split, part)["X"] - low) / span
        for part in (split.train, hiding(split.validation, 0.1), split.validation)
    )
    peer = model(**SIZES | options)
    peer.fit({"X": train}, {"X": checked, "X_ori": truth})
    return lambda x: peer.impute({"X": (x - low) / span}) * span + low


def m_rnn(split):
    """It ends in a sigmoid, so it needs values from 0 to 1. Two GRUs for each feature make its epochs slow."""
    low, high = (bound(inputs(split, split.train)["X"], (0, 1)) for bound in (np.nanmin, np.nanmax))
    options = {"rnn_hidden_size": 16, "epochs": 10, "optimizer": peers.Adam(lr=0.01)}
    return pypots_imputer(peers.imputation.MRNN, split, low, high - low, **options)


def gru_on(filler, split):
    """A GRU of the paper's size on filled values, stopped early on the validation loss."""
    fill = filler(split)
    recurrence, readout = nn.GRU(35, 64, batch_first=True), nn.Sequential(nn.Dropout(0.2), nn.Linear(64, 1))
    network, loss = nn.ModuleList([recurrence, readout]), nn.BCEWithLogitsLoss()

    def score(filled):
        return readout(recurrence(torch.as_tensor(filled, dtype=torch.float32))[1][0])[:, 0]

    (x, y), (checked, truth) = (
        (fill(part["X"]), torch.tensor(part["y"]).float()) for part in map(partial(inputs, split), split[:2])
    )
    optimizer, history = torch.optim.Adam(network.parameters(), 1e-3), []
    while len(history) < EPOCHS and (not history or len(history) - 1 - np.argmin(history) < PATIENCE):
        network.train()
        for rows in torch.randperm(len(y)).split(64):
            optimizer.zero_grad()
            loss(score(x[rows.numpy()]), y[rows]).backward()
            optimizer.step()
        network.eval()
        history.append(loss(score(checked), truth).item())
        if history[-1] == min(history):
            best = copy.deepcopy(network.state_dict())
    network.load_state_dict(best)

    def results(x):
        filled = fill(x)
        return {"risk": score(filled).sigmoid().detach().numpy(), "filled": filled}

    return results


def pypots(classifier, imputer, split, **sizes):
    """Each task gets a network of its own, as a classifier stops long before it imputes well."""
    peer = classifier(**SIZES | sizes, n_classes=2)
    peer.fit(inputs(split, split.train), inputs(split, split.validation))
    fill = pypots_imputer(imputer, split, **sizes, epochs=IMPUTER_EPOCHS)
    return lambda x: {"risk": peer.predict({"X": x})["classification_proba"][:, 1], "filled": fill(x)}


METHODS = {
    "GRU-zero": partial(gru_on, zero),
    "GRU-mean": partial(gru_on, stay_mean),
    "GRU-kNN": partial(gru_on, nearest_neighbours),
    "GRU-carry": partial(gru_on, carry_forward),
    "GRU-D": partial(pypots, peers.classification.GRUD, peers.imputation.GRUD, rnn_hidden_size=64),
    "BRITS": partial(pypots, peers.BRITS, peers.imputation.BRITS, rnn_hidden_size=64),
    "SAITS": partial(pypots, peers.classification.SAITS, peers.imputation.SAITS, **SAITS),
    # PyPOTS has no classifier for it.
    "M-RNN": partial(gru_on, m_rnn),
}


def one_fold(method, number):
    torch.manual_seed(number)
    split = fold(number)
    results, row = METHODS[method](split), {}
    for share in SHARES:
        row |= split.scores(share, **results(inputs(split, hiding(split.test, share))["X"]))
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("methods", nargs="*", default=METHODS)
    options = parser.parse_args()
    runs = {
        method: [cached(f"baseline-{method}-{k}", partial(one_fold, method, k)) for k in range(options.folds)]
        for method in options.methods
    }
    show(f"Mean of {options.folds} of 5 folds", {method: summary(rows) for method, rows in runs.items()})
