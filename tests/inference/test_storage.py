import hashlib
import json
import zipfile

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import safetensors.torch
import torch
import xarray as xr
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import MaternKernel

from pyro_ehr.errors import ModelFileError, SettingError
from pyro_ehr.guides import MGPMSGuide
from pyro_ehr.inference import Posterior, load
from pyro_ehr.models import MGPMS

from .tiny import ATTENTIVE, KINDS, TEST, TRAIN, assert_close, build, edited, fitted, quick_fit, run_python

FEW = TRAIN.select(TRAIN.stays[:12]).until("6h")
IN_A_NEW_PROCESS = """
import sys
from tiny import KINDS, TEST
from pyro_ehr.inference import load

for kind in KINDS:
    posterior = load(f"{sys.argv[1]}/{kind}.zip")
    for name, options in [("predict", {}), ("trajectory", {}), ("impute", {"draws": 2})]:
        getattr(posterior, name)(TEST, **options).to_netcdf(f"{sys.argv[1]}/{kind}-{name}.nc")
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.zip"


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewrite(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def test_a_saved_model_gives_the_same_results_in_a_new_process(tmp_path):
    for kind in KINDS:
        fitted(kind).save(tmp_path / f"{kind}.zip")
    run = run_python("-c", IN_A_NEW_PROCESS, tmp_path, PYTHONHASHSEED="7")
    assert (run.returncode, run.stderr) == (0, "")
    for kind in KINDS:
        for name, options in [("predict", {}), ("trajectory", {}), ("impute", {"draws": 2})]:
            assert_close(xr.load_dataset(tmp_path / f"{kind}-{name}.nc"), getattr(fitted(kind), name)(TEST, **options))


def test_a_loaded_model_keeps_its_history_and_saves_to_the_same_bytes(posterior, path, tmp_path):
    posterior.save(path)
    loaded = load(path)
    pd.testing.assert_frame_equal(loaded.history, posterior.history)
    assert loaded.schema == posterior.schema
    loaded.save(tmp_path / "again.zip")
    assert (tmp_path / "again.zip").read_bytes() == path.read_bytes()


def test_precision_and_term_weights_are_kept(kind, path):
    model, guide = build(kind, FEW)
    model.weights["outcome"] = 3.0
    posterior = Posterior(model.double(), guide.double())
    posterior.save(path)
    loaded = load(path)
    assert (loaded.model.dtype, loaded.model.weights["outcome"]) == (torch.float64, 3)
    assert loaded.predict(FEW).identical(posterior.predict(FEW))


def test_the_file_is_json_and_safetensors_and_names_no_stay_or_patient(kind, path):
    names = [f"Person {number}" for number in range(len(FEW))]
    cohort = edited(FEW, patients=names, static=FEW.static.assign(Name=names))
    quick_fit(*build(kind, cohort), cohort, epochs=1).save(path)
    members = members_of(path)
    assert set(members) == {"config.json", "weights.safetensors", "sha256"}
    assert json.loads(members["config.json"])["schema"]["features"] == FEW.features
    assert safetensors.torch.load(members["weights.safetensors"])
    for content in members.values():
        assert b"icu-" not in content
        assert b"Person" not in content


def test_a_full_disk_leaves_the_earlier_model_whole(path, full_disk):
    fitted("mgp").save(path)
    earlier = path.read_bytes()
    with full_disk():
        fitted("vrnn").save(path)
    assert path.read_bytes() == earlier
    assert list(path.parent.iterdir()) == [path]


def test_a_cut_off_or_damaged_file_is_refused(path):
    fitted("mgp").save(path)
    whole = path.read_bytes()
    for position in np.linspace(0, len(whole) - 400, 25).astype(int):
        for content in (whole[:position], whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :]):
            path.write_bytes(content)
            with pytest.raises(ModelFileError, match="cut off or damaged"):
                load(path)
    with pytest.raises(FileNotFoundError):
        load(path.with_name("absent.zip"))


def test_an_altered_or_newer_file_is_refused(path):
    fitted("mgp").save(path)
    members = members_of(path)
    config = json.loads(members["config.json"])

    def with_config(**changes):
        return members | {"config.json": json.dumps(config | changes).encode()}

    def signed(members):
        return members | {"sha256": hashlib.sha256(members["config.json"] + members["weights.safetensors"]).hexdigest()}

    for altered, cause in [
        (with_config(calibrations={}), "altered"),
        (members | {"weights.safetensors": members["weights.safetensors"][:-4] + b"1234"}, "altered"),
        ({"config.json": '{"format": 99}'}, "format 99 .* upgrade"),
        ({"config.json": members["config.json"]}, "not a saved model"),
        (signed(with_config(model="user.Unheard")), "needs the class user.Unheard"),
        (signed(with_config(settings=config["settings"] | {"novelty": 1})), "this release lacks.*novelty"),
        (signed(with_config(settings=config["settings"] | {"width": 4})), "does not fit the model"),
    ]:
        rewrite(path, altered)
        with pytest.raises(ModelFileError, match=cause):
            load(path)


def smoother_kernel(model):
    model.gp.time_kernels[0].nu = 1.5
    return model, MGPMSGuide(model)


def bounded_kernel(model):
    bound = GreaterThan(3.0, transform=torch.exp, inv_transform=torch.log)
    model.gp.time_kernels[0] = MaternKernel(0.5, lengthscale_constraint=bound)
    return model, MGPMSGuide(model)


def other_head(model):
    model.head = torch.nn.Linear(model.settings.width, model.settings.width)
    return model, MGPMSGuide(model)


def hooked(model):
    model.head.register_forward_hook(lambda module, inputs, output: -output)
    return model, MGPMSGuide(model)


def conditioned(model):
    values = {"weights": torch.full(model.weight_shape, 0.2), "effects": torch.full_like(model.additive.base, 0.1)}
    return pyro.condition(model, values), lambda batch: None


def written_by_hand(model):
    def guide(batch):
        mean = pyro.param("mean", lambda: torch.zeros(model.weight_shape))
        scale = pyro.param("scale", lambda: torch.full(model.weight_shape, 0.1), dist.constraints.positive)
        model.sample_weights(dist.Normal(mean, scale).to_event(2))

    return model, guide


class NarrowGuide(MGPMSGuide):
    def __init__(self, model, log_scale):
        super().__init__(model)
        torch.nn.init.constant_(self.weight_log_scale, log_scale)


def guide_with_arguments(model):
    return model, NarrowGuide(model, -5.0)


@pytest.mark.parametrize(
    "change", [smoother_kernel, bounded_kernel, other_head, hooked, conditioned, written_by_hand, guide_with_arguments]
)
def test_a_changed_model_needs_and_works_with_rebuild(change, path):
    with pyro.get_param_store().scope():
        posterior = quick_fit(*change(MGPMS.from_cohort(FEW, **ATTENTIVE)), FEW, epochs=1)
        expected = posterior.predict(FEW)
        posterior.save(path)
    with pyro.get_param_store().scope():
        with pytest.raises(ModelFileError, match="pass `rebuild=`"):
            load(path)
        assert load(path, rebuild=change).predict(FEW).identical(expected)


def test_a_wrong_rebuild_is_refused(path):
    Posterior(*other_head(MGPMS.from_cohort(FEW, **ATTENTIVE))).save(path)
    with pytest.raises(ModelFileError, match=r"differ at model\.head"):
        load(path, rebuild=smoother_kernel)
    with pytest.raises(SettingError, match=r"must return \(model, guide\)"):
        load(path, rebuild=lambda model: model)


class Pessimist(MGPMS):
    def report_risk(self, log_odds):
        super().report_risk(log_odds + 1)


def test_a_subclass_is_found_by_its_name(path):
    model = Pessimist.from_cohort(FEW, **ATTENTIVE)
    posterior = Posterior(model, MGPMSGuide(model))
    posterior.save(path)
    assert load(path).predict(FEW).identical(posterior.predict(FEW))
