"""Chooses the sizes of the embedded engine's caches and programs. The planner uses them too, so this imports no JAX.

A tile is a batch of answers that are decoded together. Its width is the number of its rows, and its span is the number
of cached tokens that it reads in each. There is one program for each width and span, so that the cost of decoding
follows the number of live answers and their present length.
"""

import math
from dataclasses import dataclass

PREFILL_CHUNK = 256
"""The most tokens that one call prefills."""
SHORTEST_SPAN = 128
"""Spans are multiples of this, but for the longest."""
MOST_SPANS = 4
"""Each span is about half of the next, and each has its own programs to compile."""
NARROWER_BY = (4, 16)
"""An accelerator has a tile of all slots, and tiles that are narrower by these factors."""
NARROWEST_WIDTH = 8
BURST = 16
CPU_BURST = 8
CPU_WIDTH = 16
"""A CPU has this one width, so that an answer's neighbours never decide which program decodes it."""
CPU_ROWS = 2
CPU_LONG_SPAN = 256
"""At longer spans, a CPU's attention is no slower on `CPU_ROWS` rows at a time than on all rows at once."""
PROMPT_LIFETIME = 3
"""A prompt stays until its group's longest answer ends, which takes about this many times as long as the mean one."""
PAUSED_CACHES = 2
"""On an accelerator, conversations that wait for a tool may take this many times the cache of answers, on the host."""
PAGE_SIZE = 128
"""Such conversations are kept in pages of this many tokens."""


@dataclass(frozen=True)
class Tiling:
    slots: int
    """The number of answers that the cache holds."""
    prompts: int
    """The number of prompts that the cache holds."""
    members: int
    """The number of answers that can share one cached prompt."""
    widths: tuple[int, ...]
    """The numbers of answers that a tile can have, in ascending order."""
    spans: tuple[int, ...]
    """The numbers of tokens that a tile can read of each prompt and each answer, in ascending order."""
    burst: int
    """The number of tokens that are decoded in one round trip to the device."""
    repeatable: bool
    """Whether an answer's logprobs must be the same, to the last bit, whichever answers are decoded beside it."""

    @property
    def memory_rows(self) -> int:
        """The number of sequences whose memories a recurrent layer holds. `MemoryRows` says which they are."""
        return self.slots + self.prompts + 2

    def in_place(self, width: int) -> bool:
        """Returns whether a tile reads the cache where it lies. Only a tile of every slot can. Others gather rows."""
        return width == self.slots and not self.repeatable

    def rows_at_once(self, span: int) -> int | None:
        """Returns how many rows attention takes at a time, or None for all of them.

        A repeatable tile cannot become narrower as answers end, so this at least lets its attention skip idle rows.
        """
        return min(CPU_ROWS, self.widths[0]) if self.repeatable and span > CPU_LONG_SPAN else None


def choose_tiling(
    on_cpu: bool, slots: int, group_size: int, longest_prompt: int, max_new_tokens: int, has_turns: bool = False
) -> Tiling:
    if on_cpu:
        widths = {min(slots, CPU_WIDTH)}
    else:
        widths = {slots} | {slots // factor for factor in NARROWER_BY if slots // factor >= NARROWEST_WIDTH}
    longest = max(longest_prompt, max_new_tokens)
    halves = (SHORTEST_SPAN * math.ceil(longest / 2**n / SHORTEST_SPAN) for n in range(MOST_SPANS))
    spans = {min(longest, span) for span in halves}
    prompts = min(slots, max(CPU_WIDTH, math.ceil(PROMPT_LIFETIME * slots / group_size)))
    return Tiling(
        slots=slots,
        # The turns of a group's episodes arrive at different times, so every slot may have another prompt.
        prompts=slots if has_turns else prompts,
        members=min(slots, group_size),
        widths=tuple(sorted(widths)),
        spans=tuple(sorted(spans)),
        burst=CPU_BURST if on_cpu else BURST,
        repeatable=on_cpu,
    )
