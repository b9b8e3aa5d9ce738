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


@pytest.mark.parametrize("path", sorted(SAVED.glob("*/*.zip")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_model_says_what_it_said(path):
    assert_says_the_same(path)


def test_the_script_writes_models_that_pass_and_never_replaces_them(tmp_path):
    write(tmp_path / "release", epochs=1)
    for name in MODELS:
        assert_says_the_same(tmp_path / "release" / f"{name}.zip")
    with pytest.raises(FileExistsError):
        write(tmp_path / "release")
