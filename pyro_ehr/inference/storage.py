"""The saved model: a zip file of config.json, weights.safetensors and their checksum."""

import hashlib
import json
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import torch

import pyro_ehr
from pyro_ehr.data.grid import Grid
from pyro_ehr.data.schema import Schema
from pyro_ehr.errors import ModelFileError, SettingError, TrainingError
from pyro_ehr.files import PathLike, atomic_path
from pyro_ehr.guides.base import GUIDES
from pyro_ehr.inference import format1
from pyro_ehr.inference.calibration import Calibration
from pyro_ehr.inference.outline import BOUNDS, is_ours
from pyro_ehr.inference.pair import Pair, Program
from pyro_ehr.inference.snapshot import Snapshot
from pyro_ehr.models import Model
from pyro_ehr.models.base import MODELS, registered_name
from pyro_ehr.runtime import HOST, seeded, usable_device

FORMAT = 2
CONFIG, WEIGHTS, CHECKSUM = "config.json", "weights.safetensors", "sha256"
Rebuild = Callable[[Model], tuple[Program, Program]]


def write(path: PathLike, pair: Snapshot, calibrations: dict[str, Calibration], history: pd.DataFrame) -> None:
    model = pair.core
    tensors = {
        name: tensor.detach().cpu().contiguous().clone() for name, tensor in _tensors(pair, not pair.is_plain).items()
    }
    # A buffer, such as an attention mask, may be infinite on purpose.
    infinite = any(parameter.isinf().any() for parameter in pair.modules.parameters())
    if infinite or any(tensor.isnan().any() for tensor in tensors.values()):
        raise TrainingError("the model's weights are not finite, so it was not saved; its training has diverged")
    config = {
        "format": FORMAT,
        "written_by": pyro_ehr.__version__,
        "model": registered_name(type(model)),
        "guide": registered_name(type(pair.guide)),
        "needs_rebuild": not pair.needs_no_code,
        "dtype": str(model.dtype).removeprefix("torch."),
        "schema": model.schema.to_json(),
        "settings": asdict(replace(model.settings, weights=model.weights)),
        "calibrations": {query: asdict(calibration) for query, calibration in calibrations.items()},
        "history": history.astype(object).where(history.notna(), None).to_dict("list"),
    }
    members = {CONFIG: json.dumps(config, indent=1, allow_nan=False).encode(), WEIGHTS: safetensors.torch.save(tensors)}
    with atomic_path(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name, content in (members | {CHECKSUM: _checksum(members)}).items():
            archive.writestr(zipfile.ZipInfo(name), content)


def read(path: PathLike, device: str, rebuild: Rebuild | None) -> tuple[Pair, dict[str, Calibration], pd.DataFrame]:
    config, tensors = _open(path)
    if config["format"] == 1:
        config, tensors = format1.upgraded(config, tensors)
    if config["needs_rebuild"] and rebuild is None:
        raise ModelFileError(f"{path} holds a model or guide that was changed in code; pass `rebuild=` to `load`")
    model_class = _registered(MODELS, config["model"], path)
    # JSON has no tuples.
    settings = {name: tuple(value) if isinstance(value, list) else value for name, value in config["settings"].items()}
    try:
        parts = Schema.from_json(config["schema"]), type(model_class.PRESETS["default"])(**settings)
    except (KeyError, TypeError) as error:
        raise ModelFileError(
            f"{path} was written by pyro-ehr {config['written_by']}, with settings that this release lacks ({error})"
        ) from error
    with seeded(0, HOST), HOST:
        model = model_class(*parts)
        programs = rebuild(model) if rebuild else (model, _registered(GUIDES, config["guide"], path)(model))
    if not isinstance(programs, tuple | list) or len(programs) != 2:
        raise SettingError(f"rebuild must return (model, guide), not {type(programs).__name__}")
    pair = Pair(*programs)
    pair.modules.to(usable_device(device), getattr(torch, config["dtype"])).eval()
    own = _tensors(pair, rebuild is not None or not all(is_ours(type(program)) for program in programs))
    shapes = [{(name, tensor.shape) for name, tensor in side.items()} for side in (own, tensors)]
    if shapes[0] != shapes[1]:
        raise ModelFileError(
            f"{path} does not fit the model built for it; they differ at {min(shapes[0] ^ shapes[1])[0]}"
        )
    with torch.no_grad():
        for name, tensor in own.items():
            tensor.copy_(tensors[name])
    format1.warn_of_narrow_intervals(path, pair.core)
    calibrations = {query: Calibration(**saved) for query, saved in config["calibrations"].items()}
    return pair, calibrations, pd.DataFrame(config["history"]).astype({"validation_loss": float})


def require_known_format(path: PathLike, version: int, newest: int) -> None:
    if version > newest:
        raise ModelFileError(f"{path} has format {version} and this release reads up to {newest}; upgrade pyro-ehr")


def _open(path: PathLike) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    try:
        with zipfile.ZipFile(path) as archive:
            config = json.loads(archive.read(CONFIG))
            require_known_format(path, config["format"], FORMAT)
            members, checksum = {name: archive.read(name) for name in (CONFIG, WEIGHTS)}, archive.read(CHECKSUM)
    except ModelFileError, FileNotFoundError, PermissionError:
        raise
    except (zipfile.BadZipFile, zlib.error, KeyError, TypeError, ValueError, EOFError, OSError, RuntimeError) as error:
        raise ModelFileError(f"{path} is not a saved model, or is cut off or damaged ({error})") from error
    if checksum != _checksum(members):
        raise ModelFileError(f"{path} was altered after it was saved: its checksum does not match")
    return config, safetensors.torch.load(members[WEIGHTS])


def _checksum(members: dict[str, bytes]) -> bytes:
    return hashlib.sha256(members[CONFIG] + members[WEIGHTS]).hexdigest().encode()


def _tensors(pair: Pair, has_own_code: bool) -> dict[str, torch.Tensor]:
    """The modules' weights, and the `pyro.param`s of hand-written code."""
    store = {}
    if has_own_code:
        # This run comes first, as a guide may make its parameters when it is first called.
        in_guide, in_model = pair.store_parameters(pair.core.place(Grid.empty(pair.core.schema).batch(np.arange(1))))
        store = in_guide | in_model
    tensors = {name: tensor for name, tensor in pair.modules.state_dict().items() if BOUNDS not in name}
    return tensors | {f"store.{name}": tensor for name, tensor in store.items()}


def _registered(classes: dict[str, Any], name: str, path: PathLike) -> Any:
    if name not in classes:
        raise ModelFileError(f"{path} needs the class {name}; define or import it before `load`")
    return classes[name]
