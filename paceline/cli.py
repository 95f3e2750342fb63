"""The command line: each command's arguments and help. The work is done in a file of `paceline/commands/`.

A command imports that file only when it runs, so that `--help` and a mistyped key are answered at once. After
adding a command or a flag, run `make generated`, which adds it to the list of public names.
"""

import json
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from cluster.manifests.options import Capacity, Kind, Options
from paceline.commands.convert import convert
from paceline.commands.terminal import errors_as_messages, laptop_command, stdout_to_stderr
from paceline.commands.train import keep_quiet, train
from paceline.recipe import load_config
from paceline.runs.log import RunLog
from policy.base.output import redacting

# typer's own tracebacks can show local variables, and with them secrets.
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Arguments = Annotated[list[str] | None, typer.Argument(metavar="[RECIPE] [key=value ...]")]
RunName = Annotated[str, typer.Argument(metavar="RUN_NAME")]
Address = Annotated[
    str | None,
    typer.Option(help="The Ray cluster's dashboard, such as http://127.0.0.1:8265. [default: a run on this machine]"),
]
Step = Annotated[int | None, typer.Option(min=1, help="The checkpoint's step. [default: the newest]")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
HELP = {"help_option_names": ["-h", "--help"]}


@app.callback()
def _paceline() -> None:
    """Train language models with GRPO on Ray actors."""
    keep_quiet()


@app.command("train", context_settings=HELP | {"ignore_unknown_options": True})
def _train(context: typer.Context, arguments: Arguments = None) -> None:
    """Train a model, or resume the run of the same name.

    RECIPE is a YAML file or a shipped recipe, such as quickstart, gsm8k or llama3.1-8b-v7x. With neither a recipe nor
    model.name, the quickstart runs. Each key=value overrides one setting, such as steps=20 or rl.group_size=16.
    MaxText's arguments work too, as they are typed for its train_rl.
    """
    with errors_as_messages("Interrupted. The same command resumes from the last checkpoint."):
        train(load_config(*arguments or [], default_recipe=context.obj))


@app.command("eval", context_settings=HELP)
def _eval(
    arguments: Annotated[list[str], typer.Argument(metavar="[RUN_FOLDER | MODEL] [RECIPE] [key=value ...]")],
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    """Score a run's checkpoint, or a model on the hub or in a folder, on held-out rows.

    A run, and a model that it exported, bring the run's settings. Any other model needs data.eval, or a recipe.
    With eval.samples=8 eval.temperature=0.7 it also gives pass@k and the majority's accuracy.
    """
    from paceline.commands.eval import evaluate
    from paceline.metrics.progress import evaluation_line

    with errors_as_messages(), stdout_to_stderr(), RunLog():
        row = evaluate(arguments, step)
    print(json.dumps(row) if as_json else evaluation_line(row))


@app.command("export", context_settings=HELP)
def _export(
    folder: Annotated[str, typer.Argument(metavar="RUN_FOLDER")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[key=value ...]")] = None,
    step: Step = None,
    output: Annotated[str | None, typer.Option(help="A new folder. [default: RUN_FOLDER/exports/STEP]")] = None,
) -> None:
    """Write a checkpoint as a Hugging Face folder. It needs no accelerator."""
    from paceline.commands.export import export_checkpoint

    with laptop_command():
        print(export_checkpoint(folder, step, output, overrides or []))


@app.command("report", context_settings=HELP)
def _report(
    folders: Annotated[list[str], typer.Argument(metavar="RUN_FOLDER [MORE ...]")],
    output: Annotated[str | None, typer.Option(help="A file or a folder. [default: the first run's folder]")] = None,
) -> None:
    """Write a run's report again, or one that compares several runs."""
    from paceline.commands.report import write_report

    with laptop_command():
        print(write_report(folders, output))


@app.command("score", context_settings=HELP)
def _score(file: Annotated[str, typer.Argument(metavar="FILE")], arguments: Arguments = None) -> None:
    """Run the configured rewards on answers from a file, and print a JSON line for each. It needs no model.

    FILE has a column called completion, and any that the rewards take. If a call fails, the exit status is 1.
    """
    from paceline.commands.score import score_file

    with laptop_command(), stdout_to_stderr(), redacting():
        results = list(score_file(file, arguments or []))
    for result in results:
        print(json.dumps(result, allow_nan=False))
    raise typer.Exit(any("errors" in result for result in results))


@app.command("scale", context_settings=HELP)
def _scale(
    run: RunName,
    counts: Annotated[list[str], typer.Argument(metavar="samplers=N max_samplers=N scorers=N environments=N")],
    address: Address = None,
) -> None:
    """Change the number of samplers, scorers or environments of a live run."""
    from paceline.commands.status import scale

    with errors_as_messages():
        scale(run, counts, address)


@app.command("status", context_settings=HELP)
def _status(run: RunName, address: Address = None) -> None:
    """Show a live run's step, time left, actors and bottleneck."""
    from paceline.commands.status import show_status

    with errors_as_messages():
        show_status(run, address)


@app.command("plan", context_settings=HELP)
def _plan(
    arguments: Arguments = None,
    with_compiler: Annotated[bool, typer.Option("--compile", help="Also compile the step for the TPUs.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show which role would run on which chips, and whether the run fits.

    It needs no accelerator and downloads no weights. If the run does not fit, it suggests a change that would.
    """
    from paceline.commands.plan import show_plan

    with laptop_command():
        show_plan(arguments or [], with_compiler=with_compiler, as_json=as_json)


@app.command("doctor", context_settings=HELP)
def _doctor(arguments: Arguments = None, as_json: AsJson = False) -> None:
    """Try what a run depends on, on the hardware that is there, and measure its rates.

    It uses random weights of the recipe's shape, with a few layers, and downloads no weights or data. If a check
    fails, the exit status is 1.
    """
    from paceline.commands.doctor import run_doctor

    with errors_as_messages():
        has_passed = run_doctor(arguments or [], as_json=as_json, actor_classes={})
    raise typer.Exit(0 if has_passed else 1)


@app.command("manifests", context_settings=HELP)
def _manifests(
    arguments: Arguments = None,
    image: Annotated[str | None, typer.Option(help="An image built from the Dockerfile. Every job needs one.")] = None,
    kind: Annotated[Kind, typer.Option(help="kueue prints the queue that the others can wait in.")] = "rayjob",
    capacity: Annotated[Capacity, typer.Option(help="How the TPUs are rented.")] = "on-demand",
    sampler_capacity: Annotated[
        Capacity | None, typer.Option(help="How the samplers' own hosts are rented. [default: as --capacity]")
    ] = None,
    max_samplers: Annotated[
        int | None, typer.Option(min=1, max=4096, help="The number of samplers that their worker group may grow to.")
    ] = None,
    namespace: Annotated[
        str | None, typer.Option(help="The Kubernetes namespace. [default: kubectl's current one]")
    ] = None,
    service_account: Annotated[
        str, typer.Option(help="The Kubernetes service account that may use the bucket.")
    ] = Options.service_account,
    secret: Annotated[
        str, typer.Option(help="A Secret whose keys, such as HF_TOKEN, become environment variables.")
    ] = Options.secret,
    environment_secret: Annotated[
        str | None, typer.Option(help="A Secret for tools and environments, whose pods do not get --secret.")
    ] = None,
    environment_memory: Annotated[
        int | None,
        typer.Option(metavar="GIB", min=4, max=4096, help="The memory of an environment's pod. [default: as planned]"),
    ] = None,
    max_environments: Annotated[
        int | None, typer.Option(min=1, max=4096, help="The number of environments that their group may grow to.")
    ] = None,
    volume: Annotated[
        str | None,
        typer.Option(metavar="CLAIM:FOLDER", help="A volume claim that all pods but the environments' mount."),
    ] = None,
    requirements: Annotated[
        str | None, typer.Option(metavar="FILE", help="A requirements.txt with what rewards and tools import.")
    ] = None,
    include: Annotated[list[str] | None, typer.Option(metavar="PATH", help="More files to send. Repeatable.")] = None,
    queue: Annotated[str | None, typer.Option(help="Kueue's LocalQueue. flex-queued has one by default.")] = None,
    retries: Annotated[
        int | None,
        typer.Option(min=0, max=10_000, help="How often a failed job is resumed. [default: 5, or 0 with --doctor]"),
    ] = None,
    lease_hours: Annotated[
        int | None, typer.Option(min=1, max=168, help="How long flex-queued hosts are asked for. [default: 168]")
    ] = None,
    max_hours: Annotated[float | None, typer.Option(help="End the job for good after this many hours.")] = None,
    reservation: Annotated[
        str | None, typer.Option(help="The Compute Engine reservation that the on-demand TPU hosts come from.")
    ] = None,
    doctor: Annotated[bool, typer.Option("--doctor", help="Run `paceline doctor` in place of training.")] = False,
) -> None:
    """Check a run, and print it as YAML for `kubectl apply -f -` on GKE.

    Set output_dir to a gs:// path, or to a folder on the --volume.
    """
    from paceline.commands.manifests import make_manifests

    with laptop_command(), stdout_to_stderr():
        options = Options(
            kind=kind,
            image=image,
            capacity=capacity,
            sampler_capacity=sampler_capacity,
            max_samplers=max_samplers,
            namespace=namespace,
            service_account=service_account,
            secret=secret,
            environment_secret=environment_secret,
            environment_memory=environment_memory,
            max_environments=max_environments,
            volume=volume,
            queue=queue,
            retries=retries,
            lease_hours=lease_hours,
            max_hours=max_hours,
            reservation=reservation,
            doctor=doctor,
        )
        text = make_manifests(load_config(*arguments or []), options, include or [], requirements)
    print(text, end="")


@app.command("convert", context_settings=HELP | {"ignore_unknown_options": True})
def _convert(
    file: Annotated[str, typer.Argument(metavar="FILE")],
    trainer: Annotated[Literal["trl", "maxtext", "verl"], typer.Option("--from", help="The trainer that FILE is for.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[key=value ...]")] = None,
    processes: Annotated[
        int | None, typer.Option(min=1, help="The number of GPUs that TRL ran on. [default: the file's, or 1]")
    ] = None,
) -> None:
    """Print another trainer's config as a commented recipe, which accounts for every key.

    For TRL and MaxText, FILE is YAML or JSON. For verl it is a launch script, which is read and never run, and may be
    followed by verl's own key=value. verl's whole command may stand in its place, or - for standard input.
    """
    with laptop_command():
        print(convert(trainer, file, processes, arguments or []), end="")


@app.command("mfu", context_settings=HELP)
def _mfu(
    folder: Annotated[str | None, typer.Argument(metavar="[RUN_FOLDER]")] = None,
    model: Annotated[str | None, typer.Option(help="A hub id or a folder, as in model.name.")] = None,
    prompts: Annotated[int | None, typer.Option(min=1, help="The prompts in one step.")] = None,
    group_size: Annotated[int | None, typer.Option(min=1, max=100_000, help="The answers to each prompt.")] = None,
    prompt_tokens: Annotated[int | None, typer.Option(min=1, help="The tokens of one prompt.")] = None,
    answer_tokens: Annotated[int | None, typer.Option(min=1, help="The tokens of one answer.")] = None,
    step_time: Annotated[float | None, typer.Option(min=0, help="The seconds that a step takes.")] = None,
    chips: Annotated[
        int | None, typer.Option(min=1, help="The chips of the learner and the samplers together.")
    ] = None,
    reference: Annotated[bool, typer.Option("--reference", help="The step has a KL term.")] = False,
    accelerator: Annotated[str | None, typer.Option(help="The chip, such as tpu7x, v6e or H100.")] = None,
    chip_tflops: Annotated[
        float | None, typer.Option(min=0, help="The peak TFLOP/s of a chip that is not known.")
    ] = None,
) -> None:
    """Show the model FLOPs utilisation of a run, or of a step given in numbers."""
    from paceline.commands.mfu import Numbers, show_mfu

    with laptop_command():
        numbers = Numbers(model, prompts, group_size, prompt_tokens, answer_tokens, step_time, chips)
        show_mfu(folder, numbers, reference, accelerator, chip_tflops)


def main(default_recipe: str | None = None) -> None:
    """Runs `paceline train` with the script's arguments, for a `run.py`. If they name no recipe, it is the default."""
    typer.main.get_group(app).commands["train"](prog_name=f"python {Path(sys.argv[0]).name}", obj=default_recipe)
