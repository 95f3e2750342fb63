"""Defines the work that every side does: a model folder, rows, and the size of a step."""

import json
import random
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from string import ascii_letters
from typing import Any

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUMS = Path(__file__).parents[1] / "paceline" / "recipes" / "sums" / "train.jsonl"
SHORTEST, LONGEST = 32, 1024
"""The range of the answers' lengths in a long-tailed workload, in tokens."""
WEIGHT_DEVIATION = 0.02
"""The standard deviation of random weights."""


@dataclass(frozen=True)
class Workload:
    on_gpu: bool
    prompts: int
    group_size: int
    new_tokens: int
    prompt_tokens: int | None = None
    shape: dict[str, int] | None = None
    """The sizes of a Qwen2 with random weights, which gets random prompts. None means SmolLM2 on the shipped sums."""
    long_tailed: bool = False

    @property
    def lengths(self) -> list[int]:
        """The lengths of a step's answers. In a long tail they are spread evenly on a log scale, and shuffled."""
        count = self.prompts * self.group_size
        if not self.long_tailed:
            return [self.new_tokens] * count
        spread = [round(SHORTEST * (self.new_tokens / SHORTEST) ** (n / (count - 1))) for n in range(count)]
        return random.Random(0).sample(spread, count)

    def for_side(self, side: str) -> "Workload":
        """Returns the workload as a variant changes it. Any other side gets it unchanged."""
        tail = replace(self, new_tokens=LONGEST, long_tailed=True)
        even = replace(self, new_tokens=round(fmean(tail.lengths)))
        return {"tail": tail, "even": even, "x10": replace(self, prompts=10 * self.prompts)}.get(side, self)


def _qwen(layers: int, hidden: int, mlp: int, vocab: int) -> dict[str, int]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp, "vocab_size": vocab}
    return sizes | {"num_attention_heads": 12, "num_key_value_heads": 2}


WORKLOADS = {
    "cpu": Workload(on_gpu=False, prompts=4, group_size=8, new_tokens=24),
    "gpu": Workload(
        on_gpu=True,
        prompts=32,
        group_size=8,
        new_tokens=256,
        prompt_tokens=256,
        shape=_qwen(layers=28, hidden=1536, mlp=8960, vocab=151936),
    ),
    # This runs the GPU workload's code at a size for a CPU. Its figures mean nothing.
    "tiny": Workload(
        on_gpu=False,
        prompts=4,
        group_size=8,
        new_tokens=8,
        prompt_tokens=8,
        shape=_qwen(layers=2, hidden=96, mlp=64, vocab=512),
    ),
}


def noise(completions: list[Any], **_: Any) -> list[float]:
    """Returns random rewards. They vary within every group, so no side can skip one."""
    return [random.random() for _ in completions]


def prepare(workload: Workload, folder: Path, steps: int) -> None:
    """Writes `model/`, which has no token that ends an answer, and `rows.jsonl`."""
    (folder / "model").mkdir()
    if workload.shape and workload.prompt_tokens:
        _write_random_model(workload.shape, folder / "model")
        draw = random.Random(0)
        count = steps * workload.for_side("x10").prompts
        prompts: list[Any] = ["".join(draw.choices(ascii_letters, k=workload.prompt_tokens)) for _ in range(count)]
    else:
        _link_smol(folder / "model")
        prompts = [[{"role": "user", "content": json.loads(row)["question"]}] for row in SUMS.read_text().splitlines()]
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


def _link_smol(folder: Path) -> None:
    from policy.files.source import find_model

    original = find_model(SMOL).folder(weights=True)
    for name in ("model.safetensors", "tokenizer.json"):
        (folder / name).symlink_to(original / name)
    for name, end in (("config.json", "eos_token_id"), ("tokenizer_config.json", "eos_token")):
        (folder / name).write_text(json.dumps(json.loads((original / name).read_text()) | {end: None}))


def _write_random_model(shape: dict[str, int], folder: Path) -> None:
    import ml_dtypes
    import numpy as np
    import tokenizers
    from safetensors.numpy import save_file

    from policy.families.registry import read_architecture
    from policy.parameters import by_tensor_name

    config = shape | {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))
    draw = np.random.default_rng(0)
    tensors = {}
    for name, parameter in by_tensor_name(read_architecture(config, "random")).items():
        mean = 1 if "norm" in name else 0
        values = mean + WEIGHT_DEVIATION * draw.standard_normal(parameter.shape, np.float32)
        tensors[name] = values.astype(ml_dtypes.bfloat16)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    # With no merges, each letter of a prompt is one token.
    characters = list(f" .0123456789{ascii_letters}")
    words = [f"w{token}" for token in range(shape["vocab_size"] - len(characters))] + characters
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({word: token for token, word in enumerate(words)}, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(dict.fromkeys(("eos_token", "pad_token", "unk_token"))))
