"""Whether the tokens that a run needs are present. Their values are never read out, and no service is asked."""

import netrc
import os
from contextlib import suppress

from huggingface_hub import get_token

from cluster.hosts.connect import has_cluster
from paceline.metrics.wandb import check_wandb
from paceline.settings.config import Config
from policy.base.errors import PacelineError

GATED_PREFIXES = ("meta-llama/", "google/gemma-3-")
"""These begin the names of the gated models whose shape paceline knows without the hub. For any other model, reading
its config.json already tries the token."""


def check_tokens(config: Config) -> str:
    """Returns which tokens are set. Raises if one that the run needs is not."""
    # A token from `hf auth login` stays on this machine. The driver passes only the variable on to other hosts.
    has_hub_token = bool(os.environ.get("HF_TOKEN") if has_cluster() else get_token())
    for name in (config.model.name, config.teacher.name):
        if name and name.startswith(GATED_PREFIXES) and not has_hub_token:
            raise PacelineError(f"{name} is gated, and HF_TOKEN is not set.")
    found = "HF_TOKEN is set" if has_hub_token else "HF_TOKEN is not set, which public models and data do not need"
    if not config.wandb_project:
        return found
    check_wandb(config)
    if not _can_use_wandb():
        raise PacelineError("wandb_project is set, and WANDB_API_KEY is not.")
    return f"{found}; Weights & Biases has a key or is offline"


def _can_use_wandb() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_MODE") in ("offline", "disabled"):
        return True
    # `wandb login` keeps its key here.
    with suppress(OSError, netrc.NetrcParseError):
        return any("wandb" in host for host in netrc.netrc().hosts)
    return False
