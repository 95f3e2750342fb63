import json
import shutil

import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, pre_tokenizers, trainers

from paceline.runs.identity import prompts_digest
from policy.base.corrections import collecting_corrections
from policy.base.errors import PacelineError
from policy.files.source import find_model
from policy.files.tokenizer import check_tokenizer, prepare_tokenizer, stop_tokens
from tests.policy.files.folders import edit_json, exported
from tests.tiny import END_OF_TURN, EOS, TEMPLATE, VOCAB, make_tokenizer

TEXT = "The 12 geese and 345 hens of the farm.\nThe sum of 30 is 42."


def relabel(folder, kind, label):
    """Gives the model a tokenizer.json of that kind, and a tokenizer_config.json that names the class `label`."""
    backend = tokenizers.Tokenizer(models.BPE())
    if kind == "bytes":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.train_from_iterator([TEXT], trainers.BpeTrainer(special_tokens=["<s>", "</s>"], show_progress=False))
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": label, "bos_token": "<s>", "eos_token": "</s>", "unk_token": None, "pad_token": None}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return backend


@pytest.mark.parametrize(
    ("family", "kind", "label"),
    [
        ("llama", "bytes", "LlamaTokenizerFast"),
        ("llama", "bytes", "Qwen2Tokenizer"),
        ("llama", "pieces", "GPT2Tokenizer"),
        ("qwen3", "bytes", "LlamaTokenizer"),
    ],
)
def test_a_wrong_class_gives_way_to_tokenizer_json_also_in_the_export(copy_of, tmp_path, family, kind, label):
    folder = copy_of(family, family == "qwen3")
    ids = relabel(folder, kind, label).encode(TEXT).ids
    assert transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT, add_special_tokens=False) != ids
    with collecting_corrections() as corrections:
        model, tokenizer = prepare_tokenizer(find_model(str(folder)))
    check_tokenizer(model, tokenizer)
    assert list(corrections) == ["data.train"] and prompts_digest("rows", model) != "rows"
    for one in (tokenizer, transformers.AutoTokenizer.from_pretrained(exported(model, tmp_path / "out"))):
        assert (one.encode(TEXT, add_special_tokens=False), one.decode(ids), one.eos_token) == (ids, TEXT, "</s>")


@pytest.mark.parametrize(("family", "label"), [("llama", "GPT2Tokenizer"), ("qwen2", "Qwen2Tokenizer")])
def test_a_fitting_class_gives_what_transformers_does(copy_of, family, label):
    folder = copy_of(family, family == "qwen2")
    relabel(folder, "bytes", label)
    with collecting_corrections() as corrections:
        model, tokenizer = prepare_tokenizer(find_model(str(folder)))
    assert tokenizer.encode(TEXT) == transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)
    assert not corrections and prompts_digest("rows", model) == "rows"


@pytest.mark.parametrize("is_in_template", [False, True])
def test_a_special_token_without_an_embedding_is_text_unless_the_template_writes_it(copy_of, is_in_template):
    """Gemma 3 1B has such a token for images."""
    folder, tokenizer = copy_of(), make_tokenizer()
    tokenizer.add_tokens([f"<unused{n}>" for n in range(VOCAB - len(tokenizer))])
    as_text = tokenizer.encode("an <image>")
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    assert max(tokenizer.encode("an <image>")) == VOCAB
    if is_in_template:
        tokenizer.chat_template += "<image>"
    tokenizer.save_pretrained(folder)
    model, tokenizer = prepare_tokenizer(find_model(str(folder)))
    if is_in_template:
        with pytest.raises(PacelineError, match=f"{VOCAB + 1} tokens but embeddings for {VOCAB}"):
            check_tokenizer(model, tokenizer)
    else:
        check_tokenizer(model, tokenizer)
        assert tokenizer.encode("an <image>") == as_text


def test_a_template_that_is_kept_for_the_processor_is_found(copy_of):
    folder = copy_of()
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert prepare_tokenizer(find_model(str(folder)))[1].chat_template == TEMPLATE


def test_a_tokenizer_that_was_saved_broken_is_refused(copy_of):
    folder = copy_of()
    relabel(folder, "bytes", "LlamaTokenizerFast")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    with pytest.raises(PacelineError, match=r"turns 'The sum of 12 and 30 is 42\.' into 'Thesumof"):
        check_tokenizer(*prepare_tokenizer(find_model(str(folder))))


@pytest.mark.parametrize("form", ["text", "file", "json", "folder", "hub"])
def test_a_chat_template_from_elsewhere_ends_answers_and_is_exported(tiny, copy_of, publish, tmp_path, form):
    folder = copy_of()
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "generation_config.json", eos_token_id=EOS)
    (tmp_path / "own.jinja").write_text(TEMPLATE, encoding="utf-8-sig")
    (tmp_path / "own.json").write_text(json.dumps({"chat_template": [{"name": "default", "template": TEMPLATE}]}))
    publish(instruct=tiny())
    forms = {"file": tmp_path / "own.jinja", "json": tmp_path / "own.json", "folder": tiny(), "hub": "lab/instruct"}
    model, tokenizer = prepare_tokenizer(find_model(str(folder)), str(forms.get(form, TEMPLATE)))
    assert (tokenizer.chat_template, stop_tokens(model, tokenizer)) == (TEMPLATE, (EOS, END_OF_TURN))
    out = exported(model, tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == TEMPLATE
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == [EOS, END_OF_TURN]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("missing.jinja", "=missing.jinja: there is no such file"),
        ("/no/such/model", "=/no/such/model is neither a folder nor a hub id"),
        ("{% for m in messages %}", " fails on a question and its answer: Unexpected end"),
        ("{{ 1 / 0 }}", " fails on a question and its answer: division by zero"),
        ("{{ prompt }}", " leaves out the user's message"),
    ],
)
def test_a_bad_chat_template_is_refused(tiny, value, message):
    with pytest.raises(PacelineError, match=f"^data.chat_template{message}"):
        prepare_tokenizer(find_model(str(tiny())), value)


@pytest.mark.vllm
def test_a_mistrals_own_format_is_ignored_although_vllm_can_read_it(tiny, tmp_path):
    folder = shutil.copytree(tiny("mistral"), tmp_path / "model")
    (folder / "tekken.json").write_text("{}")
    assert prepare_tokenizer(find_model(str(folder)))[1].encode("ab") == make_tokenizer().encode("ab")
