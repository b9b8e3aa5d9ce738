"""Saving a fit after each epoch, so that it can resume."""

import hashlib
import io
import pickle
import shutil
from pathlib import Path

import torch
from torch import nn

from pyro_ehr import __version__
from pyro_ehr.errors import ModelFileError, SettingError
from pyro_ehr.files import PathLike, atomic_path
from pyro_ehr.inference.distributed import Team
from pyro_ehr.inference.training import Progress


class Checkpoints:
    """One file in `folder`, replaced atomically. `identity` is whatever makes this fit the one that it is."""

    def __init__(self, folder: PathLike | None, identity: object, module: nn.Module, team: Team) -> None:
        self.path = None if folder is None or team.rank else Path(folder) / "checkpoint.pt"
        self.folder, self.module, self.team = folder, module, team
        shapes = [(name, tuple(tensor.shape)) for name, tensor in module.state_dict().items()]
        self.identity = hashlib.sha256(repr((identity, shapes, __version__)).encode()).hexdigest()

    def resume(self) -> Progress:
        """Put the saved weights in place, if there are any. Otherwise prove that the folder can be written."""
        saved = self.team.from_first(self._read())
        if not isinstance(saved, dict):
            self.save(Progress())
            return Progress()
        if saved["identity"] != self.identity:
            raise SettingError(
                f"the checkpoint in {self.folder} is of a fit with another model, data, settings or seed, or by "
                "another release; use those, or a new folder"
            )
        self.module.load_state_dict(saved["weights"])
        return Progress(**saved["progress"])

    def save(self, progress: Progress) -> None:
        if self.path:
            saved = {"identity": self.identity, "weights": self.module.state_dict(), "progress": vars(progress)}
            # Writing to the file itself, torch would report a full disk as a fault of its own.
            torch.save(saved, content := io.BytesIO())
            with atomic_path(self.path) as scratch:
                scratch.write_bytes(content.getbuffer())

    def _read(self) -> dict | None:
        if not self.path:
            return None
        for leftover in self.path.parent.glob(".partial-*/checkpoint.pt"):
            shutil.rmtree(leftover.parent)
        try:
            return torch.load(self.path, map_location="cpu", weights_only=True) if self.path.exists() else None
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
            raise ModelFileError(f"{self.path} is damaged; delete it to start afresh") from error
