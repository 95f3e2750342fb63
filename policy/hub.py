"""Downloads a model's files from the Hugging Face hub, and says why if it cannot."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from policy.errors import PacelineError, Unreachable


def download(name: str, revision: str | None, patterns: list[str], token: str | None = None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    # Its bars show even when all is in the cache, and would litter a job's log.
    disable_progress_bars()
    with _explain_hub_errors(name):
        return Path(str(snapshot_download(name, revision=revision, allow_patterns=patterns, token=token or None)))


@contextmanager
def _explain_hub_errors(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise Unreachable(
            f"model.name={name} is gated. Accept its licence at https://huggingface.co/{name}, "
            "and set HF_TOKEN to a token of that account."
        ) from None
    except errors.HFValidationError:
        raise PacelineError(f"model.name={name} is neither a folder nor a hub id. Check the path.") from None
    except errors.RepositoryNotFoundError:
        raise PacelineError(
            f"model.name={name} is neither a folder nor a model on the hub. "
            "Check the spelling; for a private model, set HF_TOKEN."
        ) from None
    except OSError as error:
        raise Unreachable(
            f"model.name={name} is not a folder, and could not be downloaded: {str(error).splitlines()[0]} "
            "Check the name, the network and HF_TOKEN."
        ) from None
