"""Writes the rows of `quickstart-tools`: `python -m paceline.recipes.lookup.generate`.

Each row asks for a person's number, which is random and is not in the prompt, so a guess is right once in 900 times.
The three files share no name. Tune settings on validation.jsonl, and keep test.jsonl for the final result.
"""

import json
import random
from pathlib import Path

from paceline.recipes.people.generate import NAMES

SEED = 0
ROWS = {"train": 200, "validation": 100, "test": 100}
HELD_OUT_NAMES = 20
EXAMPLE_NAME = "Tom"
# SmolLM2's chat template knows no tools, so one worked example shows the model how to write a call.
EXAMPLE = [
    {"role": "system", "content": "Call the lookup tool, then repeat its result."},
    {"role": "user", "content": "What is Tom's number?"},
    {"role": "assistant", "content": '<tool_call>\n{"name": "lookup", "arguments": {"name": "Tom"}}\n</tool_call>'},
    {"role": "tool", "content": "417"},
    {"role": "assistant", "content": "417"},
]


def generate() -> dict[str, str]:
    """Returns the text of each file, by its name."""
    rng = random.Random(SEED)
    names = [name for name in NAMES if name != EXAMPLE_NAME]
    rng.shuffle(names)
    names_of = {
        "test": names[:HELD_OUT_NAMES],
        "validation": names[HELD_OUT_NAMES : 2 * HELD_OUT_NAMES],
        "train": names[2 * HELD_OUT_NAMES :],
    }
    files = {}
    for part, count in ROWS.items():
        lines = []
        for index in range(count):
            name = names_of[part][index % len(names_of[part])]
            question = {"role": "user", "content": f"What is {name}'s number?"}
            lines.append(json.dumps({"person": name, "number": rng.randint(100, 999), "prompt": [*EXAMPLE, question]}))
        files[f"{part}.jsonl"] = "\n".join(lines) + "\n"
    return files


if __name__ == "__main__":
    for file_name, text in generate().items():
        Path(__file__).with_name(file_name).write_text(text)
