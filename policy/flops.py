"""Counts the FLOPs that a model needs for its matrix products and its attention. Padding is not counted."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache, lru_cache

from policy.families.architecture import Architecture
from policy.families.kinds import Attention
from policy.families.pattern import stacks
from policy.parameters import parameters


def forward_flops(arch: Architecture, prompt: int, answers: Iterable[int]) -> int:
    """Returns the FLOPs of a forward pass over one prompt, computed once, and answers of these lengths.

    A backward pass costs twice as much again.
    """

    def up_to(length: int) -> int:
        return length * layer_flops(arch) + mixing_flops(arch, length)

    # An answer's last token never passes through the layers, since nothing is predicted from it.
    of_prompt = up_to(prompt)
    each = [up_to(prompt + length - 1) - of_prompt + length * head_flops(arch) for length in answers]
    return of_prompt + sum(each) if each else 0


@cache
def layer_flops(arch: Architecture) -> int:
    """Returns the FLOPs of one token's products with the weights of all layers."""
    matrices = [p for p in parameters(arch) if len(p.shape) > 1 and "vocab" not in p.axes]
    return 2 * sum(round(p.elements() * p.row.used_share) * (p.layers or 1) for p in matrices)


def head_flops(arch: Architecture) -> int:
    """Returns the FLOPs of one token's logits."""
    return 2 * arch.vocab * arch.hidden


@lru_cache(maxsize=4096)
def mixing_flops(arch: Architecture, length: int) -> int:
    """Returns the FLOPs with which all layers mix the tokens of a sequence."""
    return sum(len(stack.layers) * stack.kind.mixer.mixing_flops(length) for stack in stacks(arch))


@lru_cache(maxsize=4096)
def next_token_mixing_flops(arch: Architecture, context: int, has_windows: bool = True) -> int:
    """Returns the FLOPs with which all layers mix one token with `context` tokens.

    Without `has_windows`, attention computes all those scores, as it does where a window is only a mask.
    """
    total = 0
    for stack in stacks(arch):
        mixer = stack.kind.mixer
        if not has_windows and isinstance(mixer, Attention):
            mixer = replace(mixer, window=None)
        total += len(stack.layers) * (mixer.mixing_flops(context) - mixer.mixing_flops(context - 1))
    return total
