"""The notebooks run, still make their points, and are stored with clean output."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"
TONGJI, SEPSIS = "6-tongji", "7-sepsis-alarms"
# The notebooks on real data, and the edit that keeps each from taking as long as all the others.
SHORTENED = {
    TONGJI: ("epochs=None", "epochs=1"),
    SEPSIS: ("train, rest = task.split(0.4)", "train, rest = task.split(0.04)[1].split(0.5)"),
}
# What each notebook's text rests on, loosely enough for another machine's arithmetic. It runs as a last cell.
CLAIMS = {
    "1-vrnn-with-svi": """
assert losses[-1] < losses[0]
assert evaluation.risk_scores(risk, test, resamples=0).loc["auroc", "estimate"] > 0.75
widths = evaluation.imputation_scores(checks, by="gap")["width_90"]
assert posterior.seen(some).tolist() == [False, False, True] and posterior.predict(some)["caution"][-1].item()
assert widths["up to 1 h"] < widths["over 4 to 8 h"]
""",
    "2-mgp-ms-live-risk": """
assert gap < 1e-4
assert abs(answers["that result withdrawn"].risk - answers["as replayed"].risk) < 1e-4
assert 0.85 < inside.where(scored).mean() < 0.95
""",
    "3-posterior-predictive-checks": """
default, overconfident = (evaluation.coverage_curve(tree, 0.9).item() for tree in both.values())
assert overconfident < 0.6 and 0.83 < default < 0.95
""",
    "4-calibration": """
assert comparison.loc["brier", "high"] < 0 < comparison.loc["net_benefit", "low"]
assert abs(evaluation.risk_scores(after, test, resamples=0).loc["calibration_intercept", "estimate"]) < 0.3
assert held.mean() > 0.8
""",
    "5-changing-the-model": """
assert abs(early - own_head.trajectory(test)["risk"]).max() < 1e-4
assert moved < 1e-4
assert min(row["estimate"] for row in table.values()) > 0.75
assert (effects["estimate"] - effects["truth"]).abs().max() < 0.4
""",
    TONGJI: """
assert (len(cohort), ended_early.sum(), len(remaining), metrics["folds"]) == (375, 59, 316, 5)
assert metrics["risk"]["auroc"]["estimate"] > 0.8
assert Path("tongji-report/report.html").is_file()
""",
    SEPSIS: """
assert scores.loc[(6.0, "auroc"), "estimate"] > 0.6
assert policy.loc["false_alarms_per_day", "estimate"] < 1.5 and policy.loc["sensitivity", "estimate"] > 0
""",
}
NAMES = sorted(path.stem for path in FOLDER.glob("*.ipynb"))


def read(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def outputs(notebook):
    return [output for cell in code_cells(notebook) for output in cell.outputs]


def count_figures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


def complaints(notebook):
    """Errors, warnings and progress bars."""
    return [output for output in outputs(notebook) if output.output_type == "error" or output.get("name") == "stderr"]


@pytest.mark.parametrize("name", NAMES)
def test_runs_and_makes_its_point(name, tmp_path, request, monkeypatch):
    notebook = read(name)
    if name in SHORTENED:
        monkeypatch.setenv("PYRO_EHR_DATA", str(request.getfixturevalue("data_folder").resolve()))
        [cell] = (cell for cell in code_cells(notebook) if SHORTENED[name][0] in cell.source)
        cell.source = cell.source.replace(*SHORTENED[name])
    notebook.cells.append(nbformat.v4.new_code_cell(CLAIMS[name]))
    # A backend that the environment names would keep the figures out of the notebook.
    monkeypatch.delenv("MPLBACKEND", raising=False)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert complaints(notebook) == []
    assert count_figures(notebook) == count_figures(read(name))


@pytest.mark.parametrize("name", CLAIMS)
def test_is_stored_after_one_clean_run(name):
    notebook = read(name)
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not any("execution" in cell.metadata for cell in cells), "timestamps"
    assert complaints(notebook) == []
    assert count_figures(notebook) > 0
    texts = [output.get("text") or output["data"]["text/plain"] for output in outputs(notebook)]
    assert not re.search(r"(/[\w.-]+){2}|\bat 0x", "\n".join(texts)), "a path or an address"


@pytest.mark.parametrize("name", NAMES)
def test_links_lead_to_files(name):
    prose = "\n".join(cell.source for cell in read(name).cells if cell.cell_type == "markdown")
    assert [target for target in re.findall(r"\]\(([^):#]+)\)", prose) if not (FOLDER / target).exists()] == []
