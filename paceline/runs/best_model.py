"""Keeps `best/`, a Hugging Face folder that is replaced again and again, and has to load after a kill at any moment.

Neither a disk nor a bucket can exchange two folders at once, but both can replace one file. So each version's weights
get file names of their own, and lie beside the last version's until the index, which lists the files, is replaced. The
index also says which version it lists, so that record is never out of step with the weights.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any

from etils import epath
from pydantic import BaseModel, ValidationError

from policy.base.storage import file_sizes, make_all_durable, make_durable, move_file, using, write_whole
from policy.files.tensors import INDEX_FILE

FOLDER = "best"
STAGING = ".next-best"
"""The learner exports to a folder in here, and the driver moves the files on."""
WEIGHTS_PREFIX = "model-version-"
HEADER_LENGTH_BYTES = 8
"""A safetensors file begins with the length of its header."""


@dataclass(frozen=True)
class Best:
    version: int
    attempt: int
    """A resume may make a version again with other weights, so only the two numbers together identify them."""
    metric: str
    value: float
    measured_with: dict[str, Any]
    """What the value depends on besides the weights, by setting. Values can be compared only if this is the same."""

    @property
    def label(self) -> str:
        return f"version-{self.version}-attempt-{self.attempt}"


class _Index(BaseModel):
    metadata: Best
    weight_map: dict[str, str]


class BestModel:
    def __init__(self, run: epath.Path) -> None:
        self.path = run / FOLDER
        self._staging = run / STAGING

    def read(self) -> Best | None:
        """Returns the version that the folder holds, or None if it holds no whole one."""
        with using(self.path):
            index = self._read_index()
            if index and set(index.weight_map.values()) <= file_sizes(self.path).keys():
                return index.metadata
        return None

    def is_damaged(self) -> bool:
        with using(self.path):
            has_index = (self.path / INDEX_FILE).exists()
        return has_index and not self.read()

    def foreign_weights(self) -> list[str]:
        """Returns the names of the files of weights that something else has put in the folder."""
        names = [name for name in file_sizes(self.path) if "/" not in name]
        return [name for name in names if _holds_weights(name) and not name.startswith(WEIGHTS_PREFIX)]

    def staging_for(self, best: Best) -> epath.Path:
        return self._staging / best.label

    def replace_with(self, best: Best) -> None:
        """Moves in the export that lies whole in `staging_for(best)`."""
        staged = self.staging_for(best)
        make_all_durable(staged)
        # LoRA's adapter, in a subfolder, is moved only after the index.
        files = file_sizes(staged)
        names = [name for name in files if "/" not in name and name != INDEX_FILE]
        weights = [name for name in names if _holds_weights(name)]
        for name in names:
            if name not in weights:
                move_file(staged / name, self.path / name)

        file_of: dict[str, str] = {}
        total_size = 0
        for number, name in enumerate(weights, 1):
            new_name = f"model-{best.label}-{number:05}-of-{len(weights):05}.safetensors"
            sizes = _tensor_sizes(staged / name)
            file_of |= dict.fromkeys(sizes, new_name)
            total_size += sum(sizes.values())
            move_file(staged / name, self.path / new_name)
        self._set_aside([name for name in files if "/" in name])
        make_durable(self.path, self.path.parent)

        index = {"metadata": asdict(best) | {"total_size": total_size}, "weight_map": file_of}
        write_whole(self.path / INDEX_FILE, json.dumps(index, indent=2).encode())
        self.tidy()

    def tidy(self) -> None:
        """Finishes a replacement that got as far as the index, and removes what any other has left."""
        index = self._read_index()
        if index:
            staged = self.staging_for(index.metadata)
            for name in file_sizes(staged):
                if "/" in name:
                    move_file(staged / name, self.path / name)
                    make_durable((self.path / name).parent, self.path)
        # An index that cannot be read may yet be copied again, so its weights stay.
        if index or not (self.path / INDEX_FILE).exists():
            listed = set(index.weight_map.values()) if index else set()
            for name in file_sizes(self.path):
                if name.startswith(WEIGHTS_PREFIX) and _holds_weights(name) and name not in listed:
                    (self.path / name).unlink()
        if self._staging.exists():
            self._staging.rmtree()

    def remove(self) -> None:
        (self.path / INDEX_FILE).unlink()
        self.path.rmtree()

    def _set_aside(self, names: list[str]) -> None:
        """Takes the adapter's files out while the index changes, so that they never lie beside another version's.

        They go back to their own version's staging folder, from which `tidy` restores them if the index has stayed.
        """
        index = self._read_index()
        for name in names:
            if index and (self.path / name).exists():
                move_file(self.path / name, self.staging_for(index.metadata) / name)
                make_durable((self.path / name).parent)

    def _read_index(self) -> _Index | None:
        try:
            return _Index.model_validate_json((self.path / INDEX_FILE).read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValidationError):
            return None


def _holds_weights(name: str) -> bool:
    return name.endswith(".safetensors")


def _tensor_sizes(file: epath.Path) -> dict[str, int]:
    """Returns the number of bytes in each tensor. It reads only the header, since the file may be in a bucket."""
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(HEADER_LENGTH_BYTES), "little")))
    header.pop("__metadata__", None)
    return {name: about["data_offsets"][1] - about["data_offsets"][0] for name, about in header.items()}
