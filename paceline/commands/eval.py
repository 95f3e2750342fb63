"""`paceline eval`: finds what is to be scored, and with which settings."""

import asyncio
import logging
from dataclasses import replace

from cluster.hosts.connect import autoscaled, connect, for_actors, has_cluster
from paceline.commands.train import check_working_folder
from paceline.driver.inputs import load_inputs
from paceline.driver.planning import plan_for_nodes, workload_for
from paceline.metrics.figures import Metrics
from paceline.recipe import RECIPES, load_config, names_a_recipe
from paceline.runs.first_release import model_as_trained
from paceline.runs.folder import COMPILED, output_root
from paceline.runs.stored import StoredRun, is_run, open_run
from paceline.settings.config import Config
from policy.base.errors import PacelineError

log = logging.getLogger("paceline")


def evaluate(arguments: list[str], step: int | None) -> Metrics:
    check_working_folder()
    config, run = _settings(arguments)
    if step is not None and not run:
        raise PacelineError("--step chooses among a run's checkpoints. Name the run's folder first, or leave it out.")
    if not config.evaluates:
        raise PacelineError("There are no rows to evaluate on. Set data.eval, and leave eval.prompts above 0.")
    version = run.checkpoint(step) if run else 0
    log.info(f"Evaluating step {version} of {run.path}" if run else f"Evaluating {config.model.name}")
    # The training rows are not read, and so cannot be counted.
    config = config.model_copy(update={"epochs": None})
    inputs = load_inputs(config, run.revision_for(config) if run else None, training=False, run=run and run.path)
    if not (config.rewards.functions or inputs.scorer_setup.given_by_environment):
        raise PacelineError(
            "An evaluation starts no teacher, and there is no reward to measure. Set rewards.functions."
        )
    if run:
        inputs = replace(inputs, model=model_as_trained(inputs.model, run.record))
    workload = workload_for(config, inputs.model.architecture, inputs.longest_prompt)
    workload = replace(
        workload,
        learner_holds="checkpoint" if run else "model",
        evaluated_prompts=len(inputs.held_out or ()),
        evaluated_samples=config.eval.samples,
    )
    checkpoints = for_actors(str(run.path / "checkpoints")) if run else None
    compiled = f"{run.path.parent if run else output_root(config)}/{COMPILED}"
    is_private = not has_cluster()
    with connect() as nodes:
        # This imports Ray, which reads its settings when it is first imported, so `connect` must come first.
        from paceline.driver.evaluation import measure

        plan = plan_for_nodes(workload, nodes, is_private, autoscaled())
        return {"step": version, **asyncio.run(measure(inputs, plan, checkpoints, version, compiled))}


def _settings(arguments: list[str]) -> tuple[Config, StoredRun | None]:
    """Returns the settings to evaluate with, and the run if the first argument is a run folder."""
    if not (arguments and names_a_recipe(arguments[0])):
        return _without_adapters(load_config(*arguments)), None
    target, *rest = arguments
    if is_run(target):
        run = open_run(target)
        return _run_settings(run, target, rest), run
    if target.endswith((".yaml", ".yml")) or (RECIPES / f"{target}.yaml").exists():
        return _without_adapters(load_config(*arguments)), None
    return _without_adapters(_model_settings(target, rest)), None


def _run_settings(run: StoredRun, folder: str, overrides: list[str]) -> Config:
    if overrides and names_a_recipe(overrides[0]):
        raise PacelineError(f"A run brings its own settings. Change them with key=value, or name {folder}/model.")
    for override in overrides:
        if override.partition("=")[0] in ("step", "steps", "epochs"):
            raise PacelineError(f"{override} does not choose a checkpoint. Use --step.")
    return load_config(run.settings_file(), *overrides)


def _model_settings(model: str, arguments: list[str]) -> Config:
    """Returns the settings for a model. Unless a recipe is named, a run's export is scored with the run's settings."""
    own = [f"model.name={model}", "model.weights=null"]
    if arguments and names_a_recipe(arguments[0]):
        return load_config(arguments[0], *own, *arguments[1:])
    # An export is RUN/model, RUN/best or RUN/exports/STEP.
    for depth in (1, 2):
        above = model.rstrip("/").rsplit("/", depth)[0]
        if above not in ("gs:", "gs:/") and is_run(above):
            return load_config(open_run(above).settings_file(), *own, *arguments)
    return load_config(*own, *arguments)


def _without_adapters(config: Config) -> Config:
    """Switches LoRA off. New adapters begin at 0, and so would change nothing."""
    return config.model_copy(update={"model": config.model.model_copy(update={"lora_rank": 0})})
