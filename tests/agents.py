"""Tiny models that play an environment. A random one never writes a call, so these are fitted to a few conversations.

The conversations disagree in places, which leaves the models some randomness, so that their rewards vary.
"""

import json
import re
from itertools import product

import tokenizers
import torch
import transformers

from tests.runs import toy_task
from tests.templates import QWEN2, template_text, template_tokenizer

NUMBERS = {"Ann": 3, "Bob": 7}
ROWS = [
    {"prompt": [{"role": "user", "content": f"What is {name}'s number?"}], "person": name, "number": number}
    for name, number in NUMBERS.items()
]
UPDATES = 100
MODELS_TURN = re.compile(r"<\|im_start\|>assistant\n(.*?<\|im_end\|>)", re.DOTALL)


def lookup(name: str) -> str:
    """Returns a person's number.

    Args:
        name: The person's first name.
    """
    return str(NUMBERS[name])


def tool_calling_model(folder):
    """Writes a model that calls `lookup` once or twice, in a turn each, and then answers 3 or 7 at random.

    It asks for either name, and now and then garbles a turn. It knows only the prompts of `ROWS`, and only a tool with
    the name, hints and docstring of `lookup`, which may be a method. A prompt has 42 tokens, and an episode with two
    calls as many. Train it with a small learning rate, such as 1e-4.
    """
    conversations = []
    for row, calls, answer in product(ROWS, (1, 2), NUMBERS.values()):
        call = {"type": "function", "function": {"name": "lookup", "arguments": {"name": row["person"]}}}
        exchange = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": lookup(row["person"])}]
        conversations.append([*row["prompt"], *exchange * calls, {"role": "assistant", "content": str(answer)}])
    return fitted_model(folder, conversations, [lookup])


def fitted_model(folder, conversations, tools=None):
    """Writes a model with Qwen2.5's chat template that has learned these conversations by heart."""
    render = template_tokenizer("qwen2_5").apply_chat_template
    texts = [render(conversation, tools=tools, tokenize=False) for conversation in conversations]
    tokenizer = _line_tokenizer(texts)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        # vLLM's kernel takes no smaller heads.
        head_dim=64,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    batch = tokenizer(texts, padding=True, return_tensors="pt", return_offsets_mapping=True)
    _fit(model, batch["input_ids"], torch.stack(list(map(_is_the_models, texts, batch["offset_mapping"]))))
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _line_tokenizer(texts):
    """Returns a byte-level tokenizer with a token for each line of the texts, which makes them short to learn."""
    special, plain = [*QWEN2.stops.split(), *QWEN2.special.split()], QWEN2.plain.split()
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\n|<\|\w+\|>|</?tool_call>"), "isolated"),
            tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    backend.add_special_tokens(special)
    backend.add_tokens(plain)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template_text("qwen2_5"), eos_token=special[0], pad_token=special[1]
    )


def _is_the_models(text, offsets):
    """Returns whether each token lies in one of the model's turns. `offsets` has each token's span in the text."""
    turns = [range(*found.span(1)) for found in MODELS_TURN.finditer(text)]
    return torch.tensor([any(start in turn for turn in turns) for start, _ in offsets.tolist()])


def _fit(model, tokens, is_learned):
    labels = tokens.masked_fill(~is_learned, -100)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.015, betas=(0.8, 0.9))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, UPDATES)
    # At this size, several threads only wait for each other.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for _ in range(UPDATES):
            optimizer.zero_grad()
            model(tokens, labels=labels).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
    finally:
        torch.set_num_threads(threads)


DIRECTORY = '''
import random

NUMBERS = {"Ann": 3, "Bob": 7}


class Directory:
    def reset(self, **row):
        self.luck = 0

    def lookup(self, name: str) -> str:
        """Returns a person's number.

        Args:
            name: The person's first name.
        """
        self.luck += random.random()
        return str(NUMBERS[name])

    def get_reward(self):
        return self.luck
'''
SAYS_THREE = """
def digits(completions, completion_ids):
    return [float(messages[-1]["content"] == "3") for messages in completions]
"""
"""This replaces the toy task's reward."""


def lookup_task(folder, model):
    """The arguments of a small run with several turns. Its rewards depend on the environment's seed and state."""
    task = toy_task(folder, model)
    (folder / "directory.py").write_text(DIRECTORY)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    with (folder / "rewards.py").open("a") as rewards:
        rewards.write(SAYS_THREE)
    sizes = "data.max_prompt_tokens=48", "rollout.max_new_tokens=64", "optimizer.learning_rate=1e-4"
    return [*task, f"env.factory={folder / 'directory.py'}:Directory", *sizes]
