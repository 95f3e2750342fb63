"""Finds a teacher, and checks that the student's ids mean the same to it. Neither loads any weights."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from policy.base.errors import PacelineError
from policy.families.architecture import Architecture
from policy.files.source import ModelSource, find_architecture, find_model
from policy.files.tokenizer import ORDINARY_TEXT, check_tokenizer, load_tokenizer, stop_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger("paceline")


@contextmanager
def naming_the_teacher() -> Iterator[None]:
    """Surrounds code that reads a model's files. Its errors and warnings then name `teacher.name` as the setting."""

    def renamed(message: object) -> str:
        return str(message).replace("model.name=", "teacher.name=")

    def rename_in_log(record: logging.LogRecord) -> bool:
        record.msg = renamed(record.msg)
        return True

    log.addFilter(rename_in_log)
    try:
        yield
    except PacelineError as error:
        raise type(error)(renamed(error)) from error.__cause__
    finally:
        log.removeFilter(rename_in_log)


def find_teacher(name: str, revision: str | None) -> ModelSource:
    with naming_the_teacher():
        return find_model(name, revision)


def find_teachers_architecture(name: str) -> Architecture:
    with naming_the_teacher():
        return find_architecture(name)


def check_same_tokenizer(teacher: ModelSource, student: "PreTrainedTokenizerBase", stops: Sequence[int]) -> None:
    """Refuses a teacher to which the student's ids are other tokens. `stops` are the ids that end the run's answers.

    The teacher may have further tokens, and its embedding may be padded to another size.
    """
    with naming_the_teacher():
        own = load_tokenizer(teacher)
        check_tokenizer(teacher, own)
        own_stops = stop_tokens(teacher, own)
    owner = f"teacher.name={teacher.name}"
    _compare_vocabularies(owner, own, student, stops)
    if _ids_of_ordinary_text(own) != _ids_of_ordinary_text(student):
        log.warning(
            f"{owner} has the student's tokens, but cuts text into them in another way. It reads the student's ids, "
            "which may look unusual to it."
        )
    if own.chat_template != student.chat_template:
        log.info(f"{owner} has a chat template of its own, which is not used. It reads the student's prompts.")
    if own_stops and not set(own_stops) & set(stops):
        log.warning(
            f"{owner} ends an answer with {own.convert_ids_to_tokens(list(own_stops))}, and the student with "
            f"{student.convert_ids_to_tokens(list(stops))}, so the student may learn never to stop. Set "
            "data.chat_template to the teacher's folder or hub id."
        )


def _compare_vocabularies(
    owner: str, teacher: "PreTrainedTokenizerBase", student: "PreTrainedTokenizerBase", stops: Sequence[int]
) -> None:
    """Raises if any token that the run needs differs. Releases of one model often rename their spare special tokens."""
    of_teacher = {token_id: token for token, token_id in teacher.get_vocab().items()}
    of_student = {token_id: token for token, token_id in student.get_vocab().items()}
    differing = sorted(token_id for token_id, token in of_student.items() if of_teacher.get(token_id) != token)
    if not differing:
        return
    added = set(student.added_tokens_decoder)
    in_prompts = f"{student.chat_template} {student.bos_token}"

    def is_spare(token_id: int) -> bool:
        return token_id in added and token_id not in stops and of_student[token_id] not in in_prompts

    def describe(token_id: int) -> str:
        meaning = f"{of_teacher[token_id]!r:.40}" if token_id in of_teacher else "no token"
        return f"id {token_id} is {of_student[token_id]!r:.40} to the student, and {meaning} to the teacher"

    if needed := [token_id for token_id in differing if not is_spare(token_id)]:
        raise PacelineError(
            f"{owner} has another tokenizer than model.name. They differ in {len(differing):,} of the student's "
            f"{len(of_student):,} tokens: {describe(needed[0])}. Use a teacher with the student's tokenizer."
        )
    log.warning(
        f"{owner} differs in {len(differing):,} of the student's added tokens: {describe(differing[0])}. The chat "
        "template uses none of them, so this matters only if the rows do."
    )


def _ids_of_ordinary_text(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    return tokenizer.encode(ORDINARY_TEXT, add_special_tokens=False)
