"""Mistakes get one line, in the command line's own terms."""

import ast
import errno
import resource
import shlex
from pathlib import Path

import pytest
import torch

import pyro_ehr
from pyro_ehr.cli import fit
from pyro_ehr.cli.messages import _PHRASES, in_options

FIT = "fit events.csv @columns.txt --window 6h"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", "COMMAND"),
        ("fit events.csv", "--out"),
        ("describe absent.csv", "there is no file absent.csv"),
        ("describe events.csv @absent.txt", "absent.txt"),
        ("describe .", "--source"),
        ("describe . --source physionet2012", "set-a"),
        ("describe . --source mimic3", "ICUSTAYS"),
        ("describe events.csv --sets b", "--sets does not go with --source table"),
        ("describe events.csv --stay id", "name the right one with --stay."),
        ("describe events.csv --window soon", "--window soon is not a positive duration"),
        ("describe events.csv --rename HR", "joined by '='"),
        ("describe events.csv --label-values died=2", "=1, =0 or =none"),
        ("describe events.csv @columns.txt", "--window all keeps whole records, and --no-labels"),
        ("describe model.zip", "model.zip"),
        (f"{FIT} --out new.zip --epochs 0", "--epochs"),
        (f"{FIT} --out new.zip --preset best", "unknown preset 'best'"),
        (f"{FIT} --out new.zip --step 0", "--step 0 is not"),
        (f"{FIT} --out new.zip --step 1s", "a shorter --window or a longer --step"),
        (f"{FIT} --out new.zip --device abacus", "--device abacus is not"),
        (f"{FIT} --out new.zip --validation 2", "--validation must lie between 0 and 1"),
        (f"{FIT} --out new.zip --checkpoints events.csv/run", "Not a directory"),
        ("predict absent.zip events.csv --out risk.csv", "absent.zip: No such file"),
        ("predict events.csv model.zip --out risk.csv", "events.csv is not a saved model"),
        ("predict model.zip events.csv --out model.zip", "must end in .csv"),
        ("predict model.zip events.csv --out ./events.csv", "one of the inputs"),
        ("predict model.zip events.csv @columns.txt --out stays.csv", "one of the inputs"),
        ("predict model.zip events.csv --out risk.csv --interval 90", "between 0 and 1"),
        ("impute model.zip events.csv --out filled.csv --draws 5", "needs a netCDF file"),
        ("impute model.zip events.csv @columns.txt --out filled.nc --draws 1000000", "between 0 and 100,000"),
        ("evaluate events.csv", "either MODEL DATA, or DATA and --folds"),
        ("evaluate model.zip events.csv --folds 3", "either MODEL DATA, or DATA and --folds"),
        ("evaluate model.zip events.csv --epochs 3", "--epochs goes only with --folds"),
        ("evaluate model.zip events.csv @columns.txt --show-stays nobody", "unknown stay 'nobody'"),
        ("evaluate events.csv --folds 100", "the number of patients (48)"),
        ("evaluate events.csv --folds 2 --out events.csv", "cannot write events.csv/report.html"),
        ("demo --out events.csv", "cannot write events.csv/scores.csv"),
    ],
)
def test_mistakes(fails, line, expected):
    assert expected.lower() in fails(line).lower()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--out model.zip", "pass --overwrite"),
        ("--out events.csv --overwrite", "one of the inputs"),
        ("--out . --overwrite", "it is a folder"),
        ("--out events.csv/model.zip", "Not a directory"),
        (f"--out new/{'x' * 300}", "File name too long"),
        ("--out run --checkpoints run", "will be a file"),
    ],
)
def test_the_output_is_checked_before_training(fails, monkeypatch, options, expected):
    monkeypatch.setattr(fit, "train", lambda *_: pytest.fail("training began"))
    assert expected in fails(f"{FIT} {options}")


@pytest.mark.parametrize(
    ("table", "advice"),
    [
        ("stay,time,HR,MAP\n1,03/04/2021 10:00,80,70\n", "--no-day-first"),
        ('stay,time,HR,MAP\n1,1,"1,234",70\n', "--decimal ,"),
        ("stay,time,HR,MAP\n1,1,-inf,70\n", "--missing inf --missing=-inf"),
        ("stay,time,HR,MAP,label\n1,1,80,70,went home\n", "--label-values 'went home=1'"),
        ("stay,time,HR,MAP,label\n1,1,80,70,0\n1,2,85,75,1\n", "--two-labels any"),
        ("stay,time,feature,value\n1,1,HR,80\n1,2,hr,85\n", "--rename hr=HR"),
        ("stay,day,time,HR,MAP\n1,2021-03-14,10:00,80,70\n", "--time day time"),
    ],
)
def test_the_advice_in_an_error_can_be_pasted(fails, succeeds, table, advice):
    Path("table.csv").write_text(table)
    assert advice in fails("describe table.csv --window 6h")
    assert succeeds(f"describe table.csv --window 6h {advice}").startswith("1 stay of")


@pytest.mark.parametrize(
    "text", ["data/split=train/0.csv has no rows", "there is no file stay=3.csv", "the value 'time=5' is a date's"]
)
def test_the_users_own_text_is_not_rewritten(text):
    assert in_options(text) == text


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60)])
def test_running_out_of_memory(fails, monkeypatch, allocate):
    monkeypatch.setattr(fit, "train", lambda *_: allocate())
    assert "out of memory; use fewer stays" in fails(f"{FIT} --out new.zip")


def test_a_gpu_out_of_memory_is_told_from_a_fault(fails, monkeypatch):
    def train(*_):
        raise errors.pop()

    errors = [RuntimeError("shapes differ"), torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")]
    monkeypatch.setattr(fit, "train", train)
    assert "out of memory; use fewer stays" in fails(f"{FIT} --out new.zip")
    with pytest.raises(RuntimeError, match="shapes differ"):
        fails(f"{FIT} --out new.zip")


@pytest.mark.parametrize(("command", "name"), [("predict", "risk.csv"), ("impute", "all.csv"), ("impute", "all.nc")])
def test_a_write_that_finds_no_room_names_its_file(fails, command, name):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        message = fails(f"{command} model.zip events.csv @columns.txt --out {name}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert message == f"pyro-ehr: error: {name}: File too large\n"


def test_a_full_standard_output_is_named(fails, monkeypatch):
    def write(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("sys.stdout.write", write)
        assert "standard output: No space left" in fails("describe events.csv @columns.txt --window 6h")


def test_a_name_cannot_break_the_line_or_steer_the_terminal(fails):
    name = shlex.quote("a\nb\x1b[2J.csv")
    assert "a b?[2J.csv" in fails(f"describe {name}")


def test_each_rewritten_phrase_is_one_of_the_librarys():
    texts = [
        node.value
        for path in Path(pyro_ehr.__file__).parent.rglob("*.py")
        if path.parent.name != "cli"
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    assert [phrase for phrase in _PHRASES if not any(phrase in text for text in texts)] == []
