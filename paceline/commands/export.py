"""`paceline export`: any checkpoint as a Hugging Face folder, on this machine's CPU."""

import tempfile

from safetensors import SafetensorError

from cluster.hosts.connect import for_actors
from learner.setup import LearnerSetup
from paceline.recipe import load_config
from paceline.runs.first_release import model_as_trained
from paceline.runs.parent import with_starting_weights
from paceline.runs.stored import open_run
from policy.base.config import Dtype, unless_auto
from policy.base.environment import keep_off_accelerators
from policy.base.errors import PacelineError
from policy.base.storage import open_path
from policy.files.source import find_model
from policy.files.tokenizer import prepare_tokenizer

OVERRIDES = "model.dtype", "model.name", "model.weights", "data.chat_template"


def export_checkpoint(folder: str, step: int | None, output: str | None, overrides: list[str]) -> str:
    """Returns the folder that it wrote."""
    for override in overrides:
        key = override.partition("=")[0]
        if key not in OVERRIDES:
            raise PacelineError(
                f"{key} has no bearing on an export. It takes --step, --output, and {', '.join(OVERRIDES)}."
            )
    run = open_run(folder)
    step = run.checkpoint(step)
    config = load_config(run.settings_file(), *overrides)
    target = open_path(output).expanduser() if output else run.path / "exports" / str(step)
    if output and target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise PacelineError(f"--output {output} is not empty, and nothing in it was touched. Name a new folder.")
    lora = config.model.lora
    model = find_model(config.model.name, run.revision_for(config), has_weights=False)
    # The starting weights are needed again only as LoRA's base, or for the tensors that the export keeps as they were.
    if lora or model.architecture.other_modules:
        if config.model.weights:
            model = with_starting_weights(model, config.model.weights, run.path, is_pinned=True)
        else:
            model = find_model(config.model.name, model.commits)
    model, _ = prepare_tokenizer(model_as_trained(model, run.record), config.data.chat_template)
    keep_off_accelerators()
    import jax

    from learner.update import Learner

    dtype: Dtype = unless_auto(config.model.dtype, run.record["dtype"])
    setup = LearnerSetup(model, dtype, checkpoints=for_actors(str(run.path / "checkpoints")), lora=lora, start=step)
    learner = Learner(setup, jax.devices()[:1])
    try:
        learner.export(str(target))
    except (OSError, SafetensorError) as error:
        raise PacelineError(
            f"Cannot write {target}: {error}. Each file passes through {tempfile.gettempdir()}. Name other folders "
            "with --output or TMPDIR."
        ) from None
    return str(target)
