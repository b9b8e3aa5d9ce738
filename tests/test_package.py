"""The package as a whole: what importing it costs and changes, its layers, and its metadata."""

import ast
import json
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import pyro_ehr

ROOT = Path(__file__).parents[1]
# A layer may import those before it.
LAYERS = ["errors", "extras", "files", "arguments", "runtime", "data", "datasets", "nn", "gp", "outcomes"]
LAYERS += ["models", "guides", "inference", "evaluation", "cli", "__main__"]


def last_line(code, *arguments):
    """The JSON that a new interpreter prints last."""
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout.splitlines()[-1])


def loaded_by(code, *arguments):
    watched = "import atexit, json, sys; atexit.register(lambda: print(json.dumps(list(sys.modules))))"
    return set(last_line(f"{watched}\n{code}", *arguments))


def test_help_imports_nothing_heavy():
    loaded = loaded_by("import pyro_ehr.cli; pyro_ehr.cli.main()", "fit", "--help")
    assert "pyro_ehr.cli.parser" in loaded
    assert not loaded & {"numpy", "pandas", "torch"}


def test_describing_and_scoring_need_no_torch(tmp_path):
    (tmp_path / "a.csv").write_text("stay,time,feature,value\n1,1,HR,80\n")
    code = "import pyro_ehr.cli; assert pyro_ehr.cli.main() == 0; pyro_ehr.evaluation"
    loaded = loaded_by(code, "describe", tmp_path / "a.csv")
    assert "pandas" in loaded
    assert not loaded & {"torch", "matplotlib.pyplot"}


def test_lazy_names():
    assert all(getattr(pyro_ehr, name).__name__.endswith(name) for name in pyro_ehr.__all__)
    assert not hasattr(pyro_ehr, "nothing")


def imported_layers(path):
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level = getattr(node, "level", 0)
            base = [*package[: (len(package) + 1 - level) * bool(level)], getattr(node, "module", None)]
            for alias in node.names:
                top, *rest = ".".join(filter(None, [*base, alias.name])).split(".")
                if top == "pyro_ehr" and rest and rest[0] != "__version__":
                    yield {"Cohort": "data"}.get(rest[0], rest[0])


def test_imports_point_up_the_layers():
    edges = {
        (path.relative_to(ROOT).with_suffix("").parts[1], imported)
        for path in (ROOT / "pyro_ehr").rglob("*.py")
        if path != ROOT / "pyro_ehr" / "__init__.py"
        for imported in imported_layers(path)
    }
    assert ("guides", "models") in edges
    assert [(layer, other) for layer, other in edges if LAYERS.index(other) > LAYERS.index(layer)] == []


GLOBAL_STATE = """
import ast, importlib, json, logging, pathlib, pkgutil, random, sys, warnings

# The dependencies set filters and loggers of their own, so they come first.
for path in pathlib.Path(sys.argv[1]).rglob("*.py"):
    for node in ast.parse(path.read_text("utf-8")).body:
        if isinstance(node, ast.Import | ast.ImportFrom) and "pyro_ehr" not in ast.unparse(node):
            exec(ast.unparse(node), {})
import matplotlib, numpy, pyro, torch

def state():
    return {
        "random": random.getstate(),
        "numpy": (numpy.random.get_state()[1].tolist(), numpy.random.get_state()[2], numpy.geterr()),
        "torch": (torch.get_rng_state().tolist(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "logging": (logging.root.level, list(logging.root.handlers), logging.root.manager.disable),
        "warnings": (list(warnings.filters), warnings.showwarning),
        "pyro": (pyro.settings.get(), list(pyro.get_param_store())),
        "matplotlib": repr(matplotlib.rcParams),
    }

before = state()
import pyro_ehr
for module in pkgutil.walk_packages(pyro_ehr.__path__, "pyro_ehr."):
    importlib.import_module(module.name)
print(json.dumps([name for name, value in state().items() if value != before[name]]))
"""


def test_importing_leaves_global_state_alone():
    assert last_line(GLOBAL_STATE, ROOT / "pyro_ehr") == []


def test_every_dependency_has_a_pin_that_satisfies_it():
    def applying(lines):
        return [Requirement(line) for line in lines if not line.startswith("#")]

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [line for path in ROOT.glob("requirements*.txt") for line in path.read_text().splitlines()]
    pins = {canonicalize_name(pin.name): str(pin.specifier).removeprefix("==") for pin in applying(lines)}
    for group in [project["dependencies"], *project["optional-dependencies"].values()]:
        for needed in applying(group):
            assert pins[canonicalize_name(needed.name)] in needed.specifier, needed


def test_every_data_file_is_shipped():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]["*"]
    files = [path for path in (ROOT / "pyro_ehr").rglob("*.*") if path.suffix not in (".py", ".pyc")]
    assert ROOT / "pyro_ehr" / "py.typed" in files
    assert [path for path in files if not any(map(path.match, patterns))] == []


def test_the_citation_and_the_changelog_are_of_this_version():
    assert f"\nversion: {pyro_ehr.__version__}\n" in (ROOT / "CITATION.cff").read_text()
    assert f"\n## {pyro_ehr.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
