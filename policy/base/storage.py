"""Reads and writes paths that may lie on `gs://`, and makes local copies for libraries that read only files."""

import asyncio
import errno
import hashlib
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from policy.base.errors import PacelineError, Unreachable

if TYPE_CHECKING:
    from aiohttp import ClientHandlerType, ClientRequest, ClientResponse
    from etils import epath

log = logging.getLogger("paceline")

ANSWER_S = 10
ANSWER_TRIES = 3
"""These two limit the check that a bucket can be used, which should fail quickly. gcsfs would retry for minutes."""
STALL_S = 30
"""A request on which nothing has moved for this long is given up, and sent again."""
SLOWEST_UPLOAD_BYTES_PER_S = 1 << 20
UPLOAD_BLOCK_BYTES = 64 << 20
"""A large file is sent in blocks of this size, one request after the other."""
REWRITE_BYTES = 64 << 10
"""A bucket cannot append. A file that grows with each step is written whole at each step only up to this size."""
SECONDS_PER_DAY = 24 * 60 * 60


def limit_bucket_requests() -> None:
    """Gives this process's requests to buckets a time limit. Call it before the process first uses a `gs://` path.

    gcsfs carries the requests of epath, and so those of JAX's compilation cache and of Orbax's small files. tensorstore
    carries a checkpoint's arrays. Both retry a request that has timed out, gcsfs 5 times and tensorstore 32, but
    neither has a limit by default. Orbax also asks Google's own client for the bucket's settings, and that has both.
    """
    import aiohttp
    import fsspec

    fsspec.config.conf.setdefault("gcs", {}).update(
        # The driver and the learner write to one folder, so a remembered listing would be wrong.
        use_listings_cache=False,
        # A plain number would limit the whole transfer, and would raise an error that gcsfs does not retry.
        requests_timeout=aiohttp.ClientTimeout(sock_connect=STALL_S, sock_read=STALL_S),
        session_kwargs={"middlewares": (_limit_sending, _retry_busy_download)},
    )
    os.environ.setdefault("TENSORSTORE_CURL_CONNECT_TIMEOUT_SECONDS", str(STALL_S))
    # These two are the values that JAX sets on a TPU host, and only there.
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", "60")
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES", "256")


async def _limit_sending(request: "ClientRequest", send: "ClientHandlerType") -> "ClientResponse":
    """Sends a request with a time limit that grows with its size.

    aiohttp starts its read limit once the body is sent, so alone it would wait for ever on a stalled upload.
    """
    from aiohttp import ServerTimeoutError

    limit_s = STALL_S + int(request.headers.get("Content-Length", 0)) / SLOWEST_UPLOAD_BYTES_PER_S
    try:
        async with asyncio.timeout(limit_s):
            return await send(request)
    except TimeoutError:
        log.warning(f"A request to a bucket got no answer within {limit_s:.0f} s. It is tried up to 6 times.")
        raise ServerTimeoutError("no answer in time") from None


async def _retry_busy_download(request: "ClientRequest", send: "ClientHandlerType") -> "ClientResponse":
    """Turns a busy reply to a download into the error that gcsfs retries.

    When gcsfs downloads to a file, a 429 or a 503 would otherwise make it fail with a TypeError.
    """
    from gcsfs.retry import HttpError

    response = await send(request)
    if request.url.query.get("alt") == "media" and (response.status in (408, 429) or response.status >= 500):
        response.close()
        raise HttpError({"code": response.status, "message": response.reason or ""})
    return response


def is_remote(name: str) -> bool:
    return name.startswith("gs://")


def open_path(name: str) -> "epath.Path":
    from etils import epath

    if is_remote(name):
        _filesystem()
    return epath.Path(name)


def write_whole(file: "epath.Path", content: bytes, durable: bool = True) -> None:
    """Writes the file atomically. A local file is renamed into place; a bucket cannot rename, and needs no help.

    With `durable`, it returns only once the file would survive a loss of power.
    """
    if is_remote(str(file)):
        with using(file):
            file.write_bytes(content)
        return
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        if durable:
            make_durable(partial)
        os.replace(partial, file)
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        make_durable(file.parent)


def make_durable(*paths: "epath.Path") -> None:
    """Waits until these files, and the names in these folders, are on the disk. A bucket's objects always are."""
    for path in paths:
        if is_remote(str(path)):
            continue
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Some network file systems cannot do this for a folder.
            if error.errno != errno.EINVAL:
                raise
        finally:
            os.close(descriptor)


def make_all_durable(folder: "epath.Path") -> None:
    """Waits until a folder and everything in it is on the disk."""
    if not is_remote(str(folder)):
        for inner, _, files in folder.walk():
            make_durable(*(inner / name for name in files), inner)
        make_durable(folder.parent)


def file_sizes(folder: "epath.Path") -> dict[str, int]:
    """Returns the size of each file in a folder and its subfolders, by relative path. For a bucket, it is one list."""
    if not is_remote(str(folder)):
        files = filter(Path.is_file, Path(folder).rglob("*"))
        return {str(file.relative_to(folder)): file.stat().st_size for file in sorted(files)}
    prefix = f"{str(folder).removeprefix('gs://')}/"
    with using(folder):
        listed = _filesystem().find(prefix, detail=True)
    # An object whose name ends in a slash only stands for a folder.
    return {name.removeprefix(prefix): listed[name]["size"] for name in sorted(listed) if not name.endswith("/")}


def copy_file(source: Path, target: "epath.Path") -> None:
    """Copies a large file. epath's own copy would send it to a bucket 5 MiB at a time."""
    if not is_remote(str(target)):
        shutil.copyfile(source, target)
        return
    with (
        using(target),
        source.open("rb") as reader,
        _filesystem().open(str(target), "wb", block_size=UPLOAD_BLOCK_BYTES) as writer,
    ):
        shutil.copyfileobj(reader, writer, UPLOAD_BLOCK_BYTES)


def move_file(source: "epath.Path", target: "epath.Path") -> None:
    """Moves a file within a disk or a bucket. It takes the place of any other at once, and whole."""
    if is_remote(str(target)):
        _filesystem().cp_file(str(source), str(target))
        source.unlink()
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(source, target)


def duplicate_file(source: "epath.Path", target: "epath.Path") -> None:
    """Copies a file that never changes. On one disk it makes a hard link, and between buckets it downloads nothing."""
    if is_remote(str(source)) and is_remote(str(target)):
        _filesystem().cp_file(str(source), str(target))
    elif is_remote(str(target)):
        copy_file(Path(source), target)
    elif is_remote(str(source)):
        target.parent.mkdir(parents=True, exist_ok=True)
        with using(source):
            _filesystem().get_file(str(source), str(target))
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(os.path.realpath(source), target)
        except OSError:
            # The two lie on different disks, or on one that has no hard links.
            shutil.copyfile(source, target)


def read_object(url: str) -> tuple[bytes, int] | None:
    """Returns an object's content and generation, or None if it is absent. The content may be of a later generation."""
    bucket, _, name = url.removeprefix("gs://").partition("/")
    with explain_storage_errors("", url):
        try:
            about = _filesystem().call("GET", "b/{}/o/{}", bucket, name, json_out=True)
            return _filesystem().cat_file(url), int(about["generation"])
        except FileNotFoundError:
            return None


def replace_object(url: str, content: bytes, generation: int) -> bool:
    """Writes only if the object still has this generation, where 0 means that it does not exist.

    Returns whether it wrote. It also returns False if the write arrived and its reply was lost, since the retry then
    finds a later generation.
    """
    bucket, _, name = url.removeprefix("gs://").partition("/")
    with explain_storage_errors("", url):
        store = _filesystem()
        # gcsfs's own writes can only ask for generation 0.
        address = store.base.removesuffix("storage/v1/") + "upload/storage/v1/b/{}/o"
        try:
            store.call(
                "POST", address, bucket, data=content, uploadType="media", name=name, ifGenerationMatch=generation
            )
        except FileExistsError:
            return False
    return True


def using(file: "epath.Path") -> AbstractContextManager[None]:
    """Returns a context that explains a bucket's errors, and does nothing for a local path.

    A bucket that passed its check can still fail later, as when credentials expire.
    """
    return explain_storage_errors("", str(file)) if is_remote(str(file)) else nullcontext()


def bucket_of(setting: str, url: str) -> str:
    bucket = url.removeprefix("gs://").partition("/")[0]
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]", bucket):
        raise PacelineError(f"{setting}={url} names no bucket. Write gs://my-bucket/folder, with your bucket's name.")
    return bucket


def check_bucket(setting: str, url: str, *, for_checkpoints: bool = False) -> None:
    """Raises quickly if the bucket cannot be listed. `setting` is the key that named it, for messages."""
    bucket = bucket_of(setting, url)
    with explain_storage_errors(setting, url):
        _ask_quickly("b/{}/o", bucket, maxResults=1)
        # Orbax reads the bucket's own settings, which a role for objects does not allow.
        if for_checkpoints:
            _ask_quickly("b/{}", bucket)


def warn_of_soft_delete(setting: str, url: str) -> None:
    """Warns if the bucket keeps deleted objects, and bills for them.

    A new bucket keeps them for a week, and a run deletes a checkpoint each time that it saves one.
    """
    bucket = bucket_of(setting, url)
    with explain_storage_errors(setting, url):
        settings = _ask_quickly("b/{}", bucket)
    if seconds := int(settings.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0)):
        log.warning(
            f"gs://{bucket} has soft delete on, so each checkpoint that this run deletes is still billed for "
            f"{seconds / SECONDS_PER_DAY:.0f} days. To switch that off for the whole bucket, run: "
            f"gcloud storage buckets update gs://{bucket} --clear-soft-delete"
        )


def _ask_quickly(path: str, bucket: str, **query: int) -> dict[str, Any]:
    for _ in range(ANSWER_TRIES):
        with suppress(TimeoutError):
            return _filesystem().call("GET", path, bucket, json_out=True, timeout=ANSWER_S, **query)
    raise TimeoutError


@contextmanager
def explain_storage_errors(setting: str, url: str) -> Iterator[None]:
    """Turns the storage clients' errors into messages that name the path, and the setting if one is given."""
    from aiohttp import ClientError
    from gcsfs.retry import HttpError
    from google.auth.exceptions import GoogleAuthError

    what = f"{setting}={url}" if setting else url
    try:
        yield
    except FileNotFoundError:
        raise PacelineError(f"{what}: there is no such bucket or file. Check the path.") from None
    except (OSError, TimeoutError, ValueError, ClientError, HttpError, GoogleAuthError) as error:
        raise Unreachable(
            f"{what} cannot be used: {' '.join(str(error).split())[:200] or 'no answer in time'}. Check the "
            "network and the credentials: `gcloud auth application-default login`, or on GKE the bucket's binding "
            "to the roles storage.objectAdmin and storage.bucketViewer."
        ) from None


class Mirror:
    """Lists the files that a `gs://` file, glob or folder stands for, and fetches them to the user's cache."""

    def __init__(self, setting: str, url: str, *, deep: bool = False) -> None:
        """With `deep`, the files in a folder's subfolders are listed too."""
        self._setting, self._url = setting, url
        check_bucket(setting, url)
        name = url.removeprefix("gs://").rstrip("/")
        with explain_storage_errors(setting, url):
            store = _filesystem()
            self.is_folder = store.isdir(name)
            if self.is_folder:
                listed = store.find(name, maxdepth=None if deep else 1, detail=True)
            else:
                listed = {name: store.info(name)} if store.exists(name) else store.glob(name, detail=True)
            files = {key: about for key, about in listed.items() if about["type"] == "file" and key[-1] != "/"}
            if not files:
                raise FileNotFoundError
        self._root = name if self.is_folder else os.path.commonpath([os.path.dirname(key) for key in files])
        # An object's name may hold "..", which must not lead out of the cache.
        self.names = sorted(key.removeprefix(f"{self._root}/") for key in files if not re.search(r"/\.\./|//", key))
        self.checksums = {name: files[f"{self._root}/{name}"].get("crc32c") for name in self.names}
        # Changed files get another folder, so that a stale copy is never read.
        versions = sorted(
            (key, about["size"], about.get("generation"), about.get("etag")) for key, about in files.items()
        )
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        self._folder = cache / "paceline" / hashlib.sha256(repr(versions).encode()).hexdigest()[:24]

    def fetch(self, patterns: Sequence[str] = ("*",)) -> Path:
        """Downloads the files that match a pattern and are not yet in the cache, and returns their local folder."""
        self._folder.mkdir(parents=True, exist_ok=True)
        for name in self.names:
            file = self._folder / name
            if not file.exists() and any(fnmatchcase(name, pattern) for pattern in patterns):
                file.parent.mkdir(parents=True, exist_ok=True)
                # The file is moved into place once it is whole, since other processes may be fetching it too.
                with tempfile.TemporaryDirectory(dir=self._folder.parent) as scratch:
                    with explain_storage_errors(self._setting, self._url):
                        _filesystem().get_file(f"{self._root}/{name}", f"{scratch}/part")
                    os.replace(f"{scratch}/part", file)
        return self._folder


def _filesystem() -> Any:
    import fsspec

    limit_bucket_requests()
    return fsspec.filesystem("gcs")
