"""Small byte-level tokenizers with real models' chat templates and control tokens.

The templates are read from the installed TRL, which is found without importing it.
"""

from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import tokenizers
import transformers

from rollout.config import DataConfig
from rollout.data.chat import Chat

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
MERGES = [("Ċ", "Ċ"), ("Ġ", "Ġ"), ("Ġ", "Ċ"), (">", "Ċ"), (".", "Ċ"), (".", '"'), ('"', "Ġ"), ("4", "1"), ("h", "e")]
"""In a byte-level vocabulary Ċ is a newline and Ġ a space. Most of these join a reply's edge to the template's text."""


@dataclass(frozen=True)
class Family:
    stops: str
    """The model's stop tokens, separated by spaces. The first is its end-of-sequence token."""
    special: str
    plain: str = ""
    """Added tokens that the model's tokenizer does not mark as special."""
    bos: str | None = None


QWEN2 = Family("<|im_end|> <|endoftext|>", "<|im_start|>", "<tool_call> </tool_call> <|fim_prefix|>")
QWEN3 = Family(QWEN2.stops, QWEN2.special, f"{QWEN2.plain} <tool_response> </tool_response> <think> </think>")
FAMILIES = {
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "llama3": Family(
        "<|eot_id|> <|eom_id|> <|end_of_text|>",
        "<|start_header_id|> <|end_header_id|> <|python_tag|>",
        bos="<|begin_of_text|>",
    ),
    "smollm2": Family("<|im_end|>", "<|endoftext|>", bos="<|im_start|>"),
    "gemma3": Family("<eos> <end_of_turn>", "<start_of_turn>", "<table>", bos="<bos>"),
    "gemma4": Family(
        "<eos> <turn|> <|tool_response>",
        '<|turn> <|tool> <tool|> <|tool_call> <tool_call|> <tool_response|> <|"|> <|channel> <channel|> <|think|>',
        bos="<bos>",
    ),
    "mistral": Family(
        "</s>",
        "[INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] [ARGS] "
        "[TOOL_RESULTS] [/TOOL_RESULTS] [THINK] [/THINK]",
        bos="<s>",
    ),
    "glm4": Family(
        "<|endoftext|> <|user|> <|observation|>",
        "[gMASK] <sop> <|system|> <|assistant|>",
        "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response> "
        "<arg_key> </arg_key> <arg_value> </arg_value>",
    ),
}


def family_of(name):
    return next(family for prefix, family in FAMILIES.items() if name.startswith(prefix))


def template_text(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def template_tokenizer(name, template=None):
    """Returns a tokenizer of under 300 tokens for TRL's template `name`, such as "qwen3". `template` replaces it."""
    family = family_of(name)
    symbols = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: i for i, symbol in enumerate(symbols)}, MERGES))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([*family.stops.split(), *family.special.split()])
    backend.add_tokens(family.plain.split())
    eos = family.stops.split()[0]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=template or template_text(name),
        bos_token=family.bos,
        eos_token=eos,
        pad_token=eos,
    )


@cache
def template_stops(name):
    """Returns the ids of the stop tokens in `template_tokenizer(name)`."""
    return tuple(template_tokenizer(name).convert_tokens_to_ids(family_of(name).stops.split()))


def template_chat(name, template=None, **data_settings):
    return Chat(template_tokenizer(name, template), DataConfig(train="unused.jsonl", **data_settings))
