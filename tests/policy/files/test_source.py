import json
import shutil

import pytest

from policy.base.errors import PacelineError
from policy.files.source import find_model
from policy.files.tokenizer import load_tokenizer, stop_tokens
from tests.tiny import END_OF_TURN, EOS


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "is a Gemma2ForCausalLM"),
        ({"model_type": "qwen2_moe", "architectures": ["Qwen2MoeForCausalLM"]}, "is a Qwen2MoeForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "is a LlamaForSequenceClassification"),
        ({"rope_parameters": {"rope_type": "longrope", "factor": 4}}, "scales RoPE by 'longrope'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "scales RoPE by 'dynamic'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"use_sliding_window": True}, "use_sliding_window=True"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"quantization_config": {"bits": 4}}, "is quantised"),
        ({"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight .* is missing"),
        ({"num_hidden_layers": 1}, "holds model.layers.1"),
        ({"architectures": ["OwnForCausalLM"], "auto_map": {}}, "is a OwnForCausalLM"),
        ({"model_type": ["llama"]}, "which paceline cannot train"),
        ({"hidden_size": "32"}, "hidden_size='32' in its config.json"),
        ({"num_attention_heads": 0}, "num_attention_heads=0 in its config.json"),
        ({"num_hidden_layers": 10**9}, "a whole number up to 1000"),
        ({"rope_parameters": "llama3"}, "rope_parameters='llama3' in its config.json"),
        ({"tie_word_embeddings": "false"}, "Make it true or false"),
        ({"intermediate_size": 64}, r"has shape \(48, 32\)"),
    ],
)
def test_what_the_decoder_would_get_wrong_is_refused(folder, change, message):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(PacelineError, match=message):
        find_model(str(folder))


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("damage", ["missing", "cut short"])
def test_a_damaged_folder_is_refused(folder, file, damage):
    if damage == "missing":
        (folder / file).unlink()
    else:
        (folder / file).write_bytes((folder / file).read_bytes()[:-20])
    with pytest.raises(PacelineError, match=file.partition(".")[0]):
        load_tokenizer(find_model(str(folder)))


@pytest.mark.parametrize(
    "file",
    [
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors.index.json",
    ],
)
@pytest.mark.parametrize(
    "content",
    ["", "[]", "[" * 100_000, '{"eos_token_id": "2", "eos_token": 2, "weight_map": 1}'],
    ids=["empty", "a list", "nested", "wrong types"],
)
def test_a_file_of_nonsense_is_refused_in_one_line(copy_of, file, content):
    folder = copy_of(shard_size="20KB")
    (folder / file).write_text(content)
    with pytest.raises(PacelineError, match=f"{file}|model_type unknown") as refusal:
        model = find_model(str(folder))
        stop_tokens(model, load_tokenizer(model))
    assert "\n" not in str(refusal.value)


def test_every_end_of_sequence_id_of_the_generation_config_stops_an_answer(folder):
    model = find_model(str(folder))
    assert stop_tokens(model, load_tokenizer(model)) == (EOS, END_OF_TURN)
    (folder / "generation_config.json").unlink()
    assert stop_tokens(model, load_tokenizer(model)) == (EOS,)
