"""Finds the pattern in which a model's layers repeat, so that the learner can scan them.

Gemma 3's 26 layers, for example, are two blocks: four repeats of five sliding layers and a full one, and then two
sliding layers. That makes three stacks, of 20, 4 and 2 layers. The learner keeps each stack's parameters in arrays of
their own, so its scans read them where they lie, and it compiles one layer for each stack.
"""

from dataclasses import dataclass
from functools import cache
from itertools import groupby

from policy.families.architecture import Architecture
from policy.families.kinds import LayerKind

type Run = tuple[LayerKind, int]
"""A kind of layer, and how many of that kind follow each other."""


@dataclass(frozen=True)
class Stack:
    """The layers that have the same place in each repeat of a block. All are of one kind."""

    prefix: str
    """Comes before the keys of the stack's parameters. It is empty for the first stack."""
    kind: LayerKind
    layers: tuple[int, ...]


@dataclass(frozen=True)
class Block:
    """Consecutive layers. Each repeat runs an equal share of each stack's layers, one stack after the other."""

    repeats: int
    stacks: tuple[Stack, ...]


@cache
def blocks(arch: Architecture) -> tuple[Block, ...]:
    runs = [(kind, len(list(layers))) for kind, layers in groupby(arch.kinds)]
    found = []
    first_layer = stack_number = 0
    while runs:
        period, repeats = _longest_repetition(runs)
        stride = sum(count for _, count in runs[:period])
        stacks = []
        for kind, count in runs[:period]:
            layers = tuple(first_layer + repeat * stride + i for repeat in range(repeats) for i in range(count))
            stacks.append(Stack(f"stack{stack_number}_" if stack_number else "", kind, layers))
            first_layer += count
            stack_number += 1
        found.append(Block(repeats, tuple(stacks)))
        first_layer += (repeats - 1) * stride
        runs = runs[period * repeats :]
    return tuple(found)


def stacks(arch: Architecture) -> list[Stack]:
    return [stack for block in blocks(arch) for stack in block.stacks]


def _longest_repetition(runs: list[Run]) -> tuple[int, int]:
    """Returns the period and the number of repeats that cover the most runs from the start, or (1, 1) if none do."""
    best_period = best_repeats = 1
    for period in range(2, len(runs) // 2 + 1):
        repeats = 1
        while runs[repeats * period : (repeats + 1) * period] == runs[:period]:
            repeats += 1
        if repeats > 1 and period * repeats > best_period * best_repeats:
            best_period, best_repeats = period, repeats
    return best_period, best_repeats
