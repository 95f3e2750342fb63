"""Measures model FLOPs utilisation: the arithmetic that a step needed, as a share of what its chips could have done."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from learner.config import RLConfig
from paceline.metrics.figures import Metrics
from policy.base.episodes import Group
from policy.base.metric_names import Metric
from policy.families.architecture import Architecture
from policy.flops import forward_flops
from policy.parameters import active_elements

TERA = 1e12
GKE_SAMPLE_FLOPS = 10
"""Google's MaxText sample for GKE counts this many FLOPs for each parameter and each token of every episode."""


class Lengths(NamedTuple):
    """The lengths in one group, in tokens."""

    prompt: int
    answers: Sequence[int]
    computed: Sequence[int]
    """The lengths of the answers that the learner computes. It skips those that add nothing to the gradient."""


@dataclass(frozen=True)
class FlopsMeter:
    arch: Architecture
    forward_passes: float
    """The learner's work on an episode, counted in forward passes."""
    chips: int
    """The number of chips that the run holds, including idle ones."""
    learner_chips: int
    chip_tflops: float | None
    """The peak of one chip, or None if it is unknown."""
    teacher: Architecture | None = None

    def of_groups(self, groups: Sequence[Group], computed: Sequence[Sequence[int]], times: Metrics) -> Metrics:
        """Returns a step's FLOPs and utilisation. `computed` has `Lengths.computed` for each group."""
        lengths = [
            Lengths(
                len(group.prompt.tokens),
                [len(episode.tokens) for episode in group.episodes if episode.tokens],
                of_group,
            )
            for group, of_group in zip(groups, computed, strict=True)
        ]
        return self.of_lengths(lengths, times)

    def of_lengths(self, groups: Sequence[Lengths], times: Metrics) -> Metrics:
        """Returns the FLOPs and utilisation of a step of which only the lengths are known."""
        sampling = sum(forward_flops(self.arch, group.prompt, group.answers) for group in groups)
        # Rematerialisation is not the model's arithmetic, and does not count.
        learning = self.forward_passes * sum(forward_flops(self.arch, group.prompt, group.computed) for group in groups)
        tokens = sum(group.prompt * len(group.answers) + sum(group.answers) for group in groups)
        step_s, learn_s = times[Metric.STEP_TIME], times.get(Metric.LEARN_TIME)
        teaching = 0.0
        of_teacher: Metrics = {}
        if self.teacher:
            teaching = sum(forward_flops(self.teacher, group.prompt, group.answers) for group in groups)
            of_teacher[Metric.TEACHER_FLOPS] = teaching
        return of_teacher | {
            Metric.SAMPLE_FLOPS: sampling,
            Metric.LEARN_FLOPS: learning,
            Metric.TEN_N_T_FLOPS: GKE_SAMPLE_FLOPS * active_elements(self.arch) * tokens,
            Metric.CHIPS: self.chips,
            Metric.LEARNER_CHIPS: self.learner_chips,
            Metric.CHIP_TFLOPS: self.chip_tflops,
            Metric.MFU: utilisation(sampling + teaching + learning, step_s, self.chips, self.chip_tflops),
            Metric.LEARNER_MFU: utilisation(learning, learn_s, self.learner_chips, self.chip_tflops),
        }


def forward_passes(rl: RLConfig, lora: bool) -> float:
    """Returns the learner's work on an episode in one step, counted in forward passes."""
    each_pass = forward_passes_of_update(lora=lora, reference=rl.kl_weight > 0)
    # Every mini-batch but the first needs one more forward pass, which measures π_old.
    return rl.passes * each_pass + 1 - 1 / rl.mini_batches


def forward_passes_of_update(*, lora: bool, reference: bool) -> int:
    """Returns the work of one update on an episode, counted in forward passes."""
    forward = 2 if reference else 1
    # The backward pass computes the gradients of the activations and of the weights. LoRA's weights are frozen.
    backward = 1 if lora else 2
    return forward + backward


def utilisation(flops: float, seconds: float | None, chips: int, chip_tflops: float | None) -> float | None:
    """Returns `flops` as a share of what the chips could have done, or None if the time or their peak is unknown."""
    if not seconds or not chip_tflops:
        return None
    return flops / (seconds * chips * chip_tflops * TERA)
