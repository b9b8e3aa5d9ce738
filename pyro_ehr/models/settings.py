"""The models' settings, and what makes one wrong or idle."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self, get_args, get_origin

from pyro_ehr.arguments import whole_number
from pyro_ehr.errors import SettingError

TERMS = {"outcome": 1.0, "weights": 1.0, "penalty": 1.0, "emission": 1.0}
FOR_LABELS = ["late_emphasis", "focal_exponent", "trajectory_probe", "class_weights"]
# For each reason, whether it holds and the settings (or "weights.term") that it leaves without effect.
Idle = dict[str, tuple[bool, list[str]]]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Pass any of these to `from_cohort` to override the preset.

    Attributes:
        weights: of the objective's terms; 0 turns one off.
        step: hours; None takes the cohort's.
        horizon: for outcomes in time, the longest, in hours.
        own_times: whether the GP conditions on measurements at their own times rather than on step means.
        tail, unskew: as in `Scale.learn`.
        emission: "quantile" for the learned emission, "gaussian" for the model's own estimate as it stands.
        summaries: whether the risk also uses running summaries.
        extremes: whether the network's summaries hold each feature's first, lowest and highest value.
        additive: whether an additive model on the summaries stands beside the network. False trains the network alone.
            "point" is what a model of format 1 has.
        effect_scale: the prior standard deviation of a summary's weight in the additive model, before it is learned.
        relevance_prior: how many weights' worth of evidence it takes to move a source's or a channel's scale.
        members: how many networks make up the ensemble.
        feature_dropout: the chance that a member loses a stay's feature in training.
        readout_scale: the prior standard deviation of the network's score, for hidden states of unit size.
        precision: of the Gaussian prior on the network's other weights; it is eased below 2,000 labelled stays.
        late_emphasis: the outcome's loss at step t has the weight t ** late_emphasis; see `Model.step_weights`.
        hide_rate: the share of cells that training hides.
        recipe: "paper" makes `fit` use the paper's optimiser and schedule.
    """

    weights: Mapping[str, float] = field(default_factory=TERMS.copy)
    step: float | None = None
    horizon: float | None = None
    own_times: bool = False
    tail: float = 0.002
    unskew: bool = True
    emission: Literal["quantile", "gaussian"] = "quantile"
    summaries: bool = True
    extremes: bool = True
    additive: Literal[True, False, "point"] = True
    effect_scale: float = 0.08
    relevance_prior: float = 6.0
    members: int = 1
    feature_dropout: float = 0.3
    dropout: float = 0.1
    readout_scale: float = 2.0
    precision: float = 10.0
    late_emphasis: float = 1.0
    hide_rate: float = 0.1
    recipe: Literal["default", "paper"] = "default"

    def __post_init__(self) -> None:
        for setting in fields(self):
            name, value = setting.name, getattr(self, setting.name)
            if get_origin(setting.type) is Literal and value not in get_args(setting.type):
                raise SettingError(f"{name}={value!r} must be one of {get_args(setting.type)}")
            if setting.type is int:
                object.__setattr__(self, name, whole_number(name, value, 0 if name == "draws" else 1))
            if setting.type is float and not value >= 0:
                raise SettingError(f"{name}={value!r} must not be negative")
            if name.endswith(("_scale", "_prior")) and not value > 0:
                raise SettingError(f"{name}={value!r} must be positive")
        for name, bound in [("tail", 0.5), ("feature_dropout", 1), ("dropout", 1), ("hide_rate", 1)]:
            if getattr(self, name) >= bound:
                raise SettingError(f"{name}={getattr(self, name)} must be below {bound}")
        if self.additive == "point" and self.horizon is not None:
            raise SettingError("additive='point' is for models of format 1, and cannot learn outcomes in time")
        if not all(weight >= 0 for weight in self.weights.values()):
            raise SettingError(f"the weights {self.weights} must not be negative")

    def changed(self, changes: Mapping[str, Any], owner: str) -> Self:
        """These settings with a user's `changes`. Turning off what is off anyway is the one idle change allowed."""
        known, terms = [setting.name for setting in fields(self)], changes.get("weights", {})
        if unknown := sorted(set(changes) - set(known)):
            raise SettingError(f"unknown settings {unknown}; {owner} has {known}")
        if unknown := sorted(set(terms) - set(self.weights)):
            raise SettingError(f"unknown terms {unknown}; {owner} has {list(self.weights)}")
        settings = replace(self, **{**changes, "weights": {**self.weights, **terms}})
        asked = {**changes, **{f"weights.{term}": weight for term, weight in terms.items()}}
        for reason, (holds, names) in settings.idle().items():
            for name in names:
                if holds and asked.get(name):
                    raise SettingError(f"{name}={asked[name]!r} can have no effect {reason}; leave it out")
        return settings

    def in_time(self) -> Self:
        """For outcomes in time, whose likelihood is not reweighted. `from_cohort` then sets the horizon."""
        off: dict[str, Any] = {name: type(value)() for name, value in vars(self).items() if name in FOR_LABELS}
        return replace(self, horizon=0.0, **off)

    def idle(self) -> Idle:
        return {
            "on outcomes in time": (self.horizon is not None, FOR_LABELS),
            "with summaries=False": (not self.summaries, ["additive", "extremes", "effect_scale", "relevance_prior"]),
            "without the additive model": (self.additive is not True, ["effect_scale", "relevance_prior"]),
            "with emission='gaussian'": (self.emission == "gaussian", ["weights.emission"]),
            "while the term 'penalty' has no weight": (not self.weights["penalty"], ["precision"]),
        }


@dataclass(frozen=True, kw_only=True)
class VRNNSettings(Settings):
    """Attributes, beside those of `Settings`:

    hidden, latent_size: the sizes of h and z.
    layers: the hidden layers of the inference and generation networks.
    directions: 2 adds a backward lane to each member.
    latent: "vae" hides the recurrent state from the prior, the inference network and the decoder.
    uncertainty_gate: false gives a plain GRU, without alpha and the mask.
    attention: the form of W_alpha.
    focal_exponent: 0 gives cross-entropy.
    trajectory_probe: whether the read-out for each step learns without changing the recurrence.
    """

    hidden: int = 64
    latent_size: int = 16
    layers: tuple[int, ...] = (64,)
    batch_norm: bool = False
    directions: Literal[1, 2] = 1
    latent: Literal["vrnn", "vae"] = "vrnn"
    uncertainty_gate: bool = True
    attention: Literal["diagonal", "full"] = "diagonal"
    focal_exponent: float = 0.5
    trajectory_probe: bool = False

    def idle(self) -> Idle:
        return super().idle() | {
            "with one direction": (self.directions == 1, ["weights.consistency"]),
            "without summaries": (not self.summaries, ["feature_dropout", "precision", "weights.penalty"]),
            "with uncertainty_gate=False": (not self.uncertainty_gate, ["attention"]),
            "without hidden layers": (not self.layers, ["batch_norm"]),
            "with hide_rate=0": (not self.hide_rate, ["weights.imputation"]),
        }


@dataclass(frozen=True, kw_only=True)
class MGPMSSettings(Settings):
    """Attributes, beside those of `Settings`:

    kernel: a sum of "ou", "matern32", "matern52" and "se"; each term has its own feature covariance.
    draws: Monte Carlo draws of the grid for each stay. With 0 the head gets the posterior mean and spread.
    joint: whether the outcome's gradient reaches the GP.
    head: the sequence network; `width`, `layers`, `heads` and `feed_forward` are its sizes.
    tokens: with summaries, the head looks back over about this many tokens of a usual stay.
    readout: "triangular" is the paper's, with weights for each step; "step" reads the newest token alone.
    class_weights: whether both classes weigh the same in the loss.
    """

    kernel: str = "ou+ou+ou"
    draws: int = 0
    joint: bool = False
    head: Literal["transformer", "gru", "tcn"] = "transformer"
    width: int = 96
    layers: int = 1
    heads: int = 2
    feed_forward: int = 96
    tokens: int = 8
    readout: Literal["step", "triangular"] = "step"
    class_weights: bool = False

    def changed(self, changes: Mapping[str, Any], owner: str) -> Self:
        # One convolution would see two tokens, and the paper's read-out sums over all steps.
        deeper = {"layers": max(self.layers, 3)} if changes.get("head") == "tcn" else {}
        narrower = {"readout_scale": 1.0 if changes["readout"] == "triangular" else 2.0} if "readout" in changes else {}
        return super().changed({**deeper, **narrower, **changes}, owner)

    def idle(self) -> Idle:
        return super().idle() | {
            f"with head={self.head!r}": (self.head != "transformer", ["heads", "feed_forward"]),
            "in a GRU of one layer": (self.head == "gru" and self.layers == 1, ["dropout"]),
            "where every step is a token": (not self.summaries or self.readout == "triangular", ["tokens"]),
            "without a learned emission": (self.emission == "gaussian" or not self.weights["emission"], ["hide_rate"]),
        }
