"""Writes a checkpoint's list of files and checksums, and checks a checkpoint against it.

The check has two parts. The driver compares the size of every file, and reads only Orbax's small files. The learner
compares the arrays' checksums once it has restored them, so no array is read twice.

This module imports neither JAX nor Orbax, so the driver can use it.
"""

import json
import re
import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypedDict

from etils import epath

from learner.saves import DamagedCheckpoint, damage_in
from policy.base.storage import file_sizes, using, write_whole

FILE = "checksums.json"
ITEM = "default"
"""The folder within a checkpoint in which Orbax keeps the state. A restore reads nothing else of Orbax's."""
TREE_FILE = f"{ITEM}/_METADATA"
HAS_CHECKSUMS = "has_checksums"
"""This entry of `TREE_FILE` tells a checkpoint that has lost its checksums from one of format 1, which has none."""
DESCRIPTION = re.compile(rf"{ITEM}/(_METADATA|_sharding|[^/]+/\.zarray|array_metadatas/process_[^/]*)")
"""Matches the small JSON files in which Orbax describes the arrays."""
AGGREGATE_FILE = f"{ITEM}/checkpoint"
"""paceline never writes this file. If it is there, Orbax takes the checkpoint for one of an older layout."""
MOMENTS = f"{ITEM}/mu.", f"{ITEM}/nu."
"""The names of the files that hold AdamW's moments begin with these."""
PIECE = re.compile(r"[0-9.]+")
"""Matches the name of a file that holds a piece of an array."""


class Checksums(TypedDict):
    step: int
    sizes: dict[str, int]
    """The number of bytes in each file."""
    descriptions: dict[str, int]
    """The CRC-32 of each file that describes the arrays."""
    arrays: dict[str, int]
    """The checksum of each array, from `learner.fingerprint`."""


def write_checksums(checkpoint: epath.Path, arrays: dict[str, int]) -> None:
    """Lists the files that a checkpoint has now. Call it once all ranks have written theirs."""
    sizes = _sizes(checkpoint)
    descriptions = {name: zlib.crc32(content) for name, content in _read_descriptions(checkpoint, sizes).items()}
    checksums = Checksums(step=int(checkpoint.name), sizes=sizes, descriptions=descriptions, arrays=arrays)
    write_whole(checkpoint / FILE, json.dumps({"crc32": _crc_of(checksums), "checksums": checksums}).encode())


def check_files(checkpoint: epath.Path, only_weights: bool = False) -> None:
    """Raises `DamagedCheckpoint` for any damage that shows without reading the arrays."""

    def wanted(files: dict[str, int]) -> dict[str, int]:
        return {name: value for name, value in files.items() if not (only_weights and name.startswith(MOMENTS))}

    checksums = read_checksums(checkpoint)
    with using(checkpoint):
        sizes = wanted(_sizes(checkpoint))
        descriptions = _read_descriptions(checkpoint, sizes)
    if checksums:
        checksums["sizes"] = wanted(checksums["sizes"])
        checksums["descriptions"] = wanted(checksums["descriptions"])
        _compare_files(checkpoint, checksums, sizes, descriptions)
    if AGGREGATE_FILE in sizes:
        raise damage_in(checkpoint, f"{checkpoint / AGGREGATE_FILE} does not belong to it")
    # This is for the files that have no checksum: those of format 1, and strays that Orbax would read.
    for name, content in descriptions.items():
        if not _parse(content):
            raise damage_in(checkpoint, f"{checkpoint / name} is cut short or garbled")


def check_arrays(checkpoint: epath.Path, checksums: Checksums, restored: Mapping[str, int]) -> None:
    """Raises `DamagedCheckpoint` unless the arrays that were restored have the checksums that they were saved with."""
    for array, checksum in restored.items():
        if checksum != checksums["arrays"][array]:
            folder = f"{ITEM}/{array}/"
            pieces = [name for name in checksums["sizes"] if PIECE.fullmatch(name.removeprefix(folder))]
            where = checkpoint / pieces[0] if len(pieces) == 1 else f"a file in {checkpoint / folder}"
            raise damage_in(checkpoint, f"{where} does not hold the values that were saved")


def read_checksums(checkpoint: epath.Path) -> Checksums | None:
    """Returns None for a checkpoint of format 1, and raises `DamagedCheckpoint` if the checksums are damaged."""
    file = checkpoint / FILE
    content = _read_if_there(file)
    if content is None:
        if HAS_CHECKSUMS.encode() in (_read_if_there(checkpoint / TREE_FILE) or b""):
            raise damage_in(checkpoint, f"{file} is missing")
        return None
    stored = _parse(content)
    if "checksums" not in stored or stored.get("crc32") != _crc_of(stored["checksums"]):
        raise damage_in(checkpoint, f"{file} is cut short or garbled")
    checksums: Checksums = stored["checksums"]
    if checksums["step"] != int(checkpoint.name):
        raise damage_in(checkpoint, f"{file} belongs to step {checksums['step']}")
    return checksums


def find_damage(checkpoint: epath.Path) -> DamagedCheckpoint | None:
    """Returns what `check_files` would raise."""
    try:
        check_files(checkpoint)
    except DamagedCheckpoint as damage:
        return damage
    return None


def _compare_files(
    checkpoint: epath.Path, checksums: Checksums, sizes: Mapping[str, int], descriptions: Mapping[str, bytes]
) -> None:
    for name, size in checksums["sizes"].items():
        if name not in sizes:
            raise damage_in(checkpoint, f"{checkpoint / name} is missing")
        if sizes[name] != size:
            raise damage_in(checkpoint, f"{checkpoint / name} has {sizes[name]:,} bytes, and was saved with {size:,}")
    for name, crc in checksums["descriptions"].items():
        if zlib.crc32(descriptions[name]) != crc:
            raise damage_in(checkpoint, f"{checkpoint / name} has changed since it was saved")


def _sizes(checkpoint: epath.Path) -> dict[str, int]:
    return {f"{ITEM}/{name}": size for name, size in file_sizes(checkpoint / ITEM).items()}


def _read_descriptions(checkpoint: epath.Path, files: Iterable[str]) -> dict[str, bytes]:
    names = [name for name in files if DESCRIPTION.fullmatch(name)]
    # There is one for each array and for each host, and a bucket takes a while over each.
    with ThreadPoolExecutor() as readers:
        return dict(zip(names, readers.map(lambda name: (checkpoint / name).read_bytes(), names), strict=True))


def _read_if_there(file: epath.Path) -> bytes | None:
    with using(file):
        return file.read_bytes() if file.exists() else None


def _parse(content: bytes) -> dict[str, Any]:
    """Returns the JSON object in a file's content, or an empty one if it holds none."""
    try:
        value = json.loads(content)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _crc_of(checksums: object) -> int:
    return zlib.crc32(json.dumps(checksums).encode())
