"""Models and monitors that earlier releases saved still open, and say what they said; see tests/saved/make.py."""

import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from pyro_ehr.inference import load

from ..saved.make import MODELS, followed, read_inputs, results, write

SAVED = Path(__file__).parents[1] / "saved"


def assert_says_the_same(path):
    posterior = load(path)
    found = results(posterior, read_inputs(path.parent))
    with xr.open_datatree(path.with_suffix(".nc")) as expected:
        assert set(expected.children) == set(found)
        for name, result in found.items():
            said = expected[name].to_dataset()
            xr.testing.assert_allclose(result[list(said)], said, rtol=1e-4, atol=1e-4)
    risks = json.loads((path.parent / "monitor-risks.json").read_text())[path.stem]
    np.testing.assert_allclose(followed(posterior.restore_monitor(path.parent / "monitor.json")), risks, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.* holds a model of format 1")
@pytest.mark.parametrize("path", sorted(SAVED.glob("*/*.zip")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_model_says_what_it_said(path):
    assert_says_the_same(path)


@pytest.mark.parametrize("name", ["vrnn", "mgp-ms"])
def test_a_default_model_of_format_1_warns_once_on_loading_even_if_saved_again(name, tmp_path):
    cohort, risks = read_inputs(SAVED / "0.1.0"), []
    for path in (SAVED / "0.1.0" / f"{name}.zip", tmp_path / "again.zip"):
        with pytest.warns(UserWarning, match="too narrow until it is refitted.*from_cohort") as caught:
            posterior = load(path)
        assert [(warning.filename, str(path) in str(warning.message)) for warning in caught] == [(__file__, True)]
        risks.append(posterior.predict(cohort))
        posterior.save(tmp_path / "again.zip")
    assert risks[0].identical(risks[1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["vrnn-paper", "mgp-ms-paper"])
def test_a_papers_model_of_format_1_has_no_point_estimates_to_warn_of(name):
    load(SAVED / "0.1.0" / f"{name}.zip")


def test_the_script_writes_models_that_pass_and_never_replaces_them(tmp_path):
    write(tmp_path / "release", epochs=1)
    for name in MODELS:
        assert_says_the_same(tmp_path / "release" / f"{name}.zip")
    with pytest.raises(FileExistsError):
        write(tmp_path / "release")
