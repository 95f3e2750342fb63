"""Unpacks the first release from git's history, so that a benchmark can run it beside today's code."""

import io
import subprocess
import tarfile
from pathlib import Path

FIRST_RELEASE = "92a177d"
ROOT = Path(__file__).parents[1]


def unpack_first_release(folder: Path) -> Path:
    """Returns a new folder, inside `folder`, that holds the release's files."""
    archive = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder / FIRST_RELEASE, filter="data")
    return folder / FIRST_RELEASE
