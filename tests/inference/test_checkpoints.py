import re
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

from pyro_ehr.errors import ModelFileError, SettingError
from pyro_ehr.inference.checkpoints import Checkpoints
from pyro_ehr.inference.training import StageRun

from . import tiny
from .tiny import DEFAULTS, KINDS, TRAIN, assert_same_weights, build, edited, quick_fit, run_python, weights_of

FEW = TRAIN.select(TRAIN.stays[:16]).until("5h")


def train(kind, folder, cohort=FEW, changes=None, **options):
    model, guide = build(kind, FEW, **changes or {})
    # NumPy's integers must not reach the checkpoint, which is read without unpickling.
    options = {"epochs": np.int64(2), "batch_size": 6, "validation": 0.25} | options
    return quick_fit(model, guide, cohort, checkpoints=folder, **options), weights_of(model, guide)


@pytest.mark.parametrize(
    ("kind", "options"),
    [*((kind, {}) for kind in KINDS), ("mgp", {"changes": {"joint": True, "emission": "gaussian"}, "validation": 0})],
)
def test_resuming_from_any_checkpoint_ends_as_an_unbroken_fit(kind, options, tmp_path):
    save, copies = Checkpoints.save, []

    def save_and_copy(saver, progress):
        save(saver, progress)
        copies.append(shutil.copytree(tmp_path / "unbroken", tmp_path / str(len(copies))))

    with mock.patch.object(Checkpoints, "save", save_and_copy):
        unbroken, expected = train(kind, tmp_path / "unbroken", **options)
    assert len(copies) > len(unbroken.history)
    for folder in copies[1:]:
        resumed, weights = train(kind, folder, **options)
        assert_same_weights(weights, expected)
        assert resumed.calibrations == unbroken.calibrations
        pd.testing.assert_frame_equal(*(fit.history.drop(columns="seconds") for fit in (resumed, unbroken)))
    # Starting afresh would end the same way, so show that it does not.
    with mock.patch.object(StageRun, "step", side_effect=AssertionError):
        train(kind, copies[-1], **options)


def test_a_killed_fit_resumes_to_the_same_weights(tmp_path):
    run = run_python("killed_fit.py", tmp_path)
    assert run.returncode == 0, run.stderr
    for kind in DEFAULTS:
        assert_same_weights(*torch.load(tmp_path / f"{kind}.pt"))
        assert [path.name for path in (tmp_path / kind).iterdir()] == ["checkpoint.pt"]


def test_a_full_disk_leaves_the_earlier_checkpoint_whole(tmp_path, full_disk):
    with full_disk(writes=2):
        train("mgp", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint.pt"]
    assert torch.load(tmp_path / "checkpoint.pt")["progress"]["epoch"] == 1
    assert_same_weights(train("mgp", tmp_path)[1], train("mgp", None)[1])


def test_a_folder_that_cannot_be_written_fails_before_training(tmp_path):
    (tmp_path / "file").touch()
    with mock.patch.object(StageRun, "step", side_effect=AssertionError), pytest.raises(OSError, match="file"):
        train("mgp", tmp_path / "file" / "checkpoints")


def test_the_checkpoint_of_another_fit_or_a_damaged_one_is_refused(tmp_path):
    train("mgp", tmp_path)
    others = [edited(FEW, treatments=None), edited(FEW, static=None), FEW.with_labels(1 - FEW.labels)]
    for kind, options in [("vrnn", {}), ("mgp", {"seed": 1}), *(("mgp", {"cohort": cohort}) for cohort in others)]:
        with pytest.raises(SettingError, match="another model, data, settings or seed"):
            train(kind, tmp_path, **options)
    path = tmp_path / "checkpoint.pt"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ModelFileError, match="damaged; delete it"):
        train("mgp", tmp_path)


EDITED = """
class Edited(MGPMS):
    GAIN = 0.5

    def offset(self, batch):
        return self.GAIN * batch.static[:, :1].tanh()

model = Edited.from_cohort(FEW, **ATTENTIVE)
model.gp.time_kernels[0] = MaternKernel(1.5)
model.head.register_forward_hook(lambda module, inputs, output: 2 * output if "a" in {"a", "b", "c"} else output)
"""
SCRIPT = f"""
from gpytorch.kernels import MaternKernel
from tiny import ATTENTIVE, TRAIN, quick_fit
from pyro_ehr.guides import MGPMSGuide
from pyro_ehr.models import MGPMS

FEW = TRAIN.select(TRAIN.stays[:16]).until("5h")
{EDITED}
history = quick_fit(model, MGPMSGuide(model), FEW, epochs=1, checkpoints=folder).history
"""


def run_here(script, folder):
    exec(script.replace("from tiny", f"from {tiny.__name__}"), found := {"folder": folder, "__name__": "__main__"})
    return found["history"]


def test_only_the_same_script_resumes_and_another_leaves_the_checkpoint_untouched(tmp_path):
    history, saved = run_here(SCRIPT, tmp_path), (tmp_path / "checkpoint.pt").read_bytes()
    for edit in [
        ("MaternKernel(1.5)", "MaternKernel(2.5)"),
        ("tanh", "relu"),
        ("GAIN = 0.5", "GAIN = 0.6"),
        ("2 *", "3 *"),
    ]:
        with pytest.raises(SettingError, match=re.escape(f"checkpoint in {tmp_path} is of a fit with another model")):
            run_here(SCRIPT.replace(*edit), tmp_path)
        assert (tmp_path / "checkpoint.pt").read_bytes() == saved
    script = f"folder = {str(tmp_path)!r}\n# A comment changes nothing.\n{SCRIPT}\nprint(history['seconds'].tolist())"
    run = run_python("-c", script, PYTHONHASHSEED="7")
    assert (run.stderr, run.stdout.strip()) == ("", str(history["seconds"].tolist()))
