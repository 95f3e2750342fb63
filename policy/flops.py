"""Counts the FLOPs that a model needs for its matrix products and its attention. Padding is not counted."""

from collections.abc import Iterable
from functools import cache

from policy.families.architecture import Architecture
from policy.families.pattern import stacks
from policy.parameters import parameters


def forward_flops(arch: Architecture, prompt: int, answers: Iterable[int]) -> int:
    """Returns the FLOPs of a forward pass over one prompt, computed once, and answers of these lengths.

    A backward pass costs twice as much again.
    """
    per_token = _flops_per_token(arch)
    all_stacks = stacks(arch)

    def up_to(length: int) -> int:
        mixing = sum(len(stack.layers) * stack.kind.mixer.mixing_flops(length) for stack in all_stacks)
        return length * per_token + mixing

    # An answer's last token never passes through the layers, since nothing is predicted from it.
    of_prompt = up_to(prompt)
    each = [up_to(prompt + length - 1) - of_prompt + 2 * length * arch.vocab * arch.hidden for length in answers]
    return of_prompt + sum(each) if each else 0


@cache
def _flops_per_token(arch: Architecture) -> int:
    matrices = [p for p in parameters(arch) if len(p.shape) > 1 and "vocab" not in p.axes]
    return 2 * sum(round(p.elements() * p.row.used_share) * (p.layers or 1) for p in matrices)
