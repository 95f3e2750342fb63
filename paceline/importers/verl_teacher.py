"""Translates verl's on-policy distillation, in the one form whose gradient is that of paceline's teacher."""

from paceline.importers.table import Translation
from paceline.importers.verl_keys import ACTOR, DISTILLATION, ROLLOUT, TEACHER

DIFFERENCES_OF_LOGPROBS = ("k1", "kl")


def learns_from_teacher_alone(verl: Translation) -> bool:
    return bool(verl["distillation.enabled"] and not verl[DISTILLATION + "use_task_rewards"])


def translate_teacher(verl: Translation, updates_per_step: int) -> None:
    """Sets the teacher. It must follow the translation of the rewards and the KL term, which it may switch off."""
    if not verl["distillation.enabled"]:
        keys = [key for key in verl.given if key.startswith("distillation.")]
        verl.mark_ignored(keys, "Distillation is not enabled")
        return
    _refuse_other_forms(verl, updates_per_step)
    verl.set("teacher.name", verl[TEACHER], TEACHER)
    if learns_from_teacher_alone(verl):
        verl.set("rewards.weights", [0] * len(verl.settings["rewards.functions"]), DISTILLATION + "use_task_rewards")
        verl.settings.pop("rl.kl_weight", None)
        verl.settings.pop("rl.kl_times_ratio", None)
        unused = [DISTILLATION + "distillation_loss_coef", ACTOR + "use_kl_loss", ACTOR + "kl_loss_coef"]
        verl.mark_ignored(unused, "Without task rewards, verl learns from the distillation loss alone")
    elif verl[TEACHER]:
        verl.set(
            "teacher.weight", verl[DISTILLATION + "distillation_loss_coef"], DISTILLATION + "distillation_loss_coef"
        )


def _refuse_other_forms(verl: Translation, updates_per_step: int) -> None:
    if not verl[TEACHER]:
        verl.refuse_job(f"distillation.enabled without {TEACHER}", "paceline has one teacher for all rows")
    only_form = "paceline distils as verl does with loss_mode=k1, use_policy_gradient=True and the vanilla losses"
    accepted = {
        DISTILLATION + "loss_mode": DIFFERENCES_OF_LOGPROBS,
        DISTILLATION + "use_policy_gradient": (True,),
        DISTILLATION + "policy_loss_mode": ("vanilla",),
        ACTOR + "policy_loss.loss_mode": ("vanilla",),
    }
    for key, values in accepted.items():
        if verl[key] not in values:
            verl.refuse_job(f"{key}={verl[key]} with distillation", only_form)
    if verl[DISTILLATION + "loss_max_clamp"] is not None:
        verl.refuse_job(DISTILLATION + "loss_max_clamp", "The teacher's part of an advantage has no bound")
    if verl[ROLLOUT + "temperature"] != 1:
        verl.refuse_job(
            f"{ROLLOUT}temperature={verl[ROLLOUT + 'temperature']:g} with distillation",
            "verl takes the teacher's logprobs at a temperature of 1, and paceline at the student's",
        )
    if updates_per_step > 1:
        verl.refuse_job(
            "distillation.enabled with several updates in a step",
            "verl clips the teacher's part by itself and renews it in each update, and paceline does neither",
        )
