"""Each model's default settings, and its paper's."""

from pyro_ehr.models.settings import TERMS, MGPMSSettings, VRNNSettings

VRNN_PRESETS = {
    "default": VRNNSettings(
        weights={"elbo": 0.002, "consistency": 0.1, "imputation": 0.01} | TERMS | {"emission": 0.01},
        members=2,
        readout_scale=4.0,
    ),
    "paper": VRNNSettings(
        # The paper's consistency and imputation losses are means over a batch of 64 stays; the others are sums.
        weights={"elbo": 1e-5, "consistency": 1 / 64, "imputation": 0.01 / 64, "outcome": 0.25}
        | {"emission": 0.0, "weights": 1e-3, "penalty": 0.0},
        tail=0.02,
        unskew=False,
        emission="gaussian",
        summaries=False,
        dropout=0.2,
        readout_scale=4.0,
        late_emphasis=0.0,
        hide_rate=0.05,
        recipe="paper",
        layers=(32, 16),
        batch_norm=True,
        directions=2,
        focal_exponent=5.0,
        trajectory_probe=True,
    ),
}

MGP_MS_PRESETS = {
    "default": MGPMSSettings(weights={"measurements": 1.0} | TERMS, members=4),
    "paper": MGPMSSettings(
        weights={"measurements": 1.0} | TERMS | {"emission": 0.0, "penalty": 0.0},
        step=4.0,
        unskew=False,
        emission="gaussian",
        summaries=False,
        feature_dropout=0.0,
        dropout=0.3,
        readout_scale=1.0,
        late_emphasis=0.0,
        hide_rate=0.0,
        recipe="paper",
        kernel="se",
        draws=50,
        joint=True,
        width=512,
        layers=6,
        heads=8,
        feed_forward=2048,
        readout="triangular",
        class_weights=True,
    ),
}
