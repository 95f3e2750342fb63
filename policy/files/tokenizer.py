"""Loads a model's tokenizer, and finds the ids that end its answers.

transformers rebuilds a tokenizer from the class that tokenizer_config.json names, and takes little more than the
vocabulary from tokenizer.json. Some published models name the wrong class. For those, tokenizer.json is used as it is.
"""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from policy.base.corrections import note_correction
from policy.base.errors import PacelineError
from policy.files.chat_template import find_chat_template
from policy.files.location import read_json
from policy.files.source import SMALL_FILES, VOCABULARY_FILES, ModelSource

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger("paceline")

PLAIN_SENTENCE = "The sum of 12 and 30 is 42."
"""Any tokenizer that can be trained with gives this back."""
ORDINARY_TEXT = "It's 12,345 km from Zoë's café (or 6789.5?).\nShe WON'T say: \\boxed{x^2} = 42! 答案是四十二。"
"""Two tokenizers count as the same if they agree on this."""
SETTINGS_FILE = "tokenizer_config.json"
GENERATION_FILE = "generation_config.json"
AS_STORED = "PreTrainedTokenizerFast"
"""With this class, every release of transformers uses tokenizer.json as it is."""


def load_tokenizer(model: ModelSource) -> "PreTrainedTokenizerBase":
    return prepare_tokenizer(model)[1]


def prepare_tokenizer(
    model: ModelSource, chat_template: str | None = None
) -> tuple[ModelSource, "PreTrainedTokenizerBase"]:
    """Returns the model and its tokenizer. `chat_template` is the setting `data.chat_template`.

    Wherever the tokenizer departs from the model's files, the model that is returned has `edited_files` to match, so
    that its export tokenises and stops as the run did.
    """
    owner = str(model.tokenizer_location)
    folder = model.tokenizer_location.fetch(SMALL_FILES)
    tokenizer, is_corrected = _load(folder, model, owner)
    edited = {}
    settings = {}
    if is_corrected:
        log.warning(f"{owner}: transformers' class for it would change the text, so tokenizer.json is used as it is.")
        note_correction("data.train", "The prompts are now tokenised as the model's tokenizer.json says.")
        # Under this class, transformers 4 would also return token_type_ids, which these models do not take.
        settings = {"tokenizer_class": AS_STORED, "model_input_names": ["input_ids", "attention_mask"]}
        settings |= tokenizer.special_tokens_map
    if chat_template:
        tokenizer.chat_template = edited["chat_template.jinja"] = find_chat_template(chat_template)
        settings["chat_template"] = tokenizer.chat_template
        if (end_of_turn := _end_of_turn(tokenizer)) is not None:
            generation = _read_if_present(model.folder(weights=False) / GENERATION_FILE, str(model.location))
            ids = sorted({*stop_tokens(model, tokenizer), end_of_turn})
            edited[GENERATION_FILE] = json.dumps(generation | {"eos_token_id": ids}, indent=2)
    if settings:
        edited[SETTINGS_FILE] = json.dumps(_read_if_present(folder / SETTINGS_FILE, owner) | settings, indent=2)
    if not tokenizer.chat_template:
        # An older multimodal model keeps its template for its processor, where the tokenizer does not look.
        tokenizer.chat_template = _read_if_present(folder / "chat_template.json", owner).get("chat_template")
    _forget_tokens_without_embedding(tokenizer, model.architecture.vocab)
    return replace(model, edited_files=edited), tokenizer


def check_tokenizer(model: ModelSource, tokenizer: "PreTrainedTokenizerBase") -> None:
    """Refuses a tokenizer that has ids beyond the embedding, or that cannot give back a plain sentence."""
    owner = model.tokenizer_location
    size = max(tokenizer.get_vocab().values(), default=0) + 1
    if size > model.architecture.vocab:
        raise PacelineError(
            f"{owner} has a tokenizer of {size} tokens but embeddings for {model.architecture.vocab}. "
            "Use the tokenizer that came with the weights."
        )
    backend = tokenizer.backend_tokenizer
    returned = backend.decode(_encode(backend, PLAIN_SENTENCE), skip_special_tokens=False)
    if returned.strip() != PLAIN_SENTENCE:
        raise PacelineError(
            f"{owner} has a tokenizer that turns {PLAIN_SENTENCE!r} into {returned!r:.80}. "
            "Put the original model's tokenizer.json in its folder."
        )


def stop_tokens(model: ModelSource, tokenizer: "PreTrainedTokenizerBase") -> tuple[int, ...]:
    """Returns every id that ends an answer. Nothing else is taken from generation_config.json."""
    folder = model.folder(weights=False)
    listed = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    for name in (GENERATION_FILE, "config.json"):
        edited = model.edited_files.get(name)
        settings = json.loads(edited) if edited else _read_if_present(folder / name, str(model.location))
        if "eos_token_id" not in settings and isinstance(settings.get("text_config"), dict):
            settings = settings["text_config"]
        if (given := settings.get("eos_token_id")) is not None:
            ids = given if isinstance(given, list) else [given]
            if not all(isinstance(token, int | None) for token in ids):
                raise PacelineError(f"{model.location}: {name} has eos_token_id={given!r:.60}. Give it token ids.")
            listed += [token for token in ids if token is not None]
            break
    return tuple(sorted(set(listed)))


def _forget_tokens_without_embedding(tokenizer: "PreTrainedTokenizerBase", vocab: int) -> None:
    """Makes plain text of the special tokens that the model lacks and has no need of, such as Gemma 3 1B's for images.

    A token that the template writes, or that begins or ends a text, stays, and `check_tokenizer` refuses it.
    """
    needed = f"{tokenizer.chat_template} {tokenizer.bos_token} {tokenizer.eos_token}"
    beyond = [token for token_id, token in tokenizer.added_tokens_decoder.items() if token_id >= vocab]
    if not beyond or any(token.content in needed or not token.special for token in beyond):
        return
    state = json.loads(tokenizer.backend_tokenizer.to_str())
    state["added_tokens"] = [token for token in state["added_tokens"] if token["id"] < vocab]
    # tokenizers has no method that removes a token.
    tokenizer.backend_tokenizer.__setstate__(json.dumps(state).encode())


def _load(folder: Path, model: ModelSource, owner: str) -> tuple["PreTrainedTokenizerBase", bool]:
    """Returns the tokenizer, and whether it replaces the one that transformers would have built."""
    from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

    # Without its files, transformers builds an empty tokenizer and says nothing.
    if not any((folder / file).exists() for file in VOCABULARY_FILES):
        raise PacelineError(
            f"{owner} has no tokenizer.json. Save the tokenizer beside the weights, in transformers' format. "
            "A Mistral's tekken.json is not read."
        )
    # transformers' own errors do not say which file is damaged.
    for name in (SETTINGS_FILE, "special_tokens_map.json", "added_tokens.json"):
        _read_if_present(folder / name, owner)
    reading = "tokenizer.json"
    try:
        stored = Tokenizer.from_file(str(folder / reading)) if (folder / reading).exists() else None
        reading = f"its tokenizer from config.json and {SETTINGS_FILE}"
        # An adapter's folder has no config.json, by which transformers also chooses the class.
        config = None if (folder / "config.json").exists() else AutoConfig.for_model(model.architecture.family)
        # vLLM installs mistral-common, with which transformers would read a Mistral's tekken.json instead.
        rebuilt = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False, mistral_format=False)
        if stored is None or _is_faithful(rebuilt.backend_tokenizer, stored, model):
            return rebuilt, False
        # The class may supply these two where tokenizer_config.json does not.
        ends = {name: str(getattr(rebuilt, name)) for name in ("bos_token", "eos_token")}
        known_ends: dict[str, Any] = {
            name: token for name, token in ends.items() if stored.token_to_id(token) is not None
        }
        return PreTrainedTokenizerFast.from_pretrained(folder, **known_ends), True
    except Exception as error:
        # tokenizers raises a plain Exception, and transformers whatever a value of the wrong type leads to.
        reason = " ".join(str(error).split())[:200]
        raise PacelineError(f"{owner}: cannot load {reading} ({reason}). Copy the model's files again.") from None


def _is_faithful(rebuilt: Tokenizer, stored: Tokenizer, model: ModelSource) -> bool:
    """Returns whether transformers' tokenizer treats ordinary text as tokenizer.json does."""
    for text in (PLAIN_SENTENCE, ORDINARY_TEXT):
        ids = _encode(stored, text)
        rebuilt_ids = _encode(rebuilt, text)
        if not stored.decode(ids).strip() == rebuilt.decode(ids).strip() == stored.decode(rebuilt_ids).strip():
            return False
        # transformers gives every Qwen2 its own way of cutting text into words, whatever its files say, and Qwen3
        # shares that class. An export would be used that way too, so such a model is trained that way.
        is_qwens_cut = model.architecture.family.startswith("qwen") and type(rebuilt.model) is type(stored.model)
        if rebuilt_ids != ids and not is_qwens_cut:
            return False
    return True


def _encode(backend: Tokenizer, text: str) -> list[int]:
    # tokenizer.json may have been saved with either switched on.
    backend.no_truncation()
    backend.no_padding()
    return backend.encode(text, add_special_tokens=False).ids


def _end_of_turn(tokenizer: "PreTrainedTokenizerBase") -> int | None:
    """Returns the added token with which the chat template ends an assistant's message, if it uses one."""
    question, answer = "Question.", "Answer."
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    try:
        text = str(tokenizer.apply_chat_template(messages, tokenize=False))
    except Exception as error:
        # A template is the user's code, and can raise anything.
        reason = " ".join(str(error).split())[:200]
        raise PacelineError(f"data.chat_template fails on a question and its answer: {reason}. Correct it.") from None
    if question not in text:
        raise PacelineError("data.chat_template leaves out the user's message. Have it write each of `messages`.")
    ending = text.partition(answer)[2].strip()
    ids = _encode(tokenizer.backend_tokenizer, ending)
    if ids and ids[0] in tokenizer.added_tokens_decoder and ids[0] != tokenizer.unk_token_id:
        return ids[0]
    if ending:
        log.warning(
            f"data.chat_template ends a turn with {ending!r:.60}, for which the model has no token. "
            "To end an answer there, put that text in rollout.stop_strings."
        )
    return None


def _read_if_present(file: Path, owner: str) -> dict[str, Any]:
    return read_json(file, owner) if file.exists() else {}
