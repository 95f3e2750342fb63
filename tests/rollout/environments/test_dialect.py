"""Compares the reading of turns and the writing of replies with whole renderings by real templates, and with TRL."""

import json
import pickle
import subprocess
import sys
from functools import cache
from types import SimpleNamespace

import msgpack
import pytest
import tokenizers
import trl
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils import get_json_schema
from trl.chat_template_utils import add_response_schema, parse_response

from policy.base.errors import PacelineError
from rollout.environments.dialect import Dialect
from tests.templates import family_of, template_chat, template_stops, template_text


def lookup(name: str, count: int = 1, exact: bool = False, among: list[int] | None = None):
    """Looks up a number.

    Args:
        name: Whose number.
        count: How many.
        exact: Whether the name must match.
        among: The numbers to choose from.
    """


TOOLS = [get_json_schema(lookup)]
QUESTION = {"role": "user", "content": "What is Tom's number?"}
ARGUMENTS = {"name": "75001", "count": 3, "exact": True, "among": [1, 2]}
CALL = '<tool_call>\n{"name": "lookup", "arguments": {"name": "Tom"}}\n</tool_call>'
KNOWN_TO_TRL = ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_coder", "llama3_1", "llama3_2", "gemma4"]
WITH_TOOLS = [*KNOWN_TO_TRL, "gemma4_v10", "mistral_medium_3_5", "glm4moe"]
WITHOUT_TOOLS = ["smollm2", "gemma3"]
TEXTS = ["417", "", " \n", "\n\n a. \n", 'She said "hi".', "a\\b\tc é 答\n", "StandInAnswer", "<table>"]
ENDS = {"qwen": "<|im_end|>", "smol": "<|im_end|>", "llama": "<|eot_id|>", "gemma3": "<end_of_turn>", "mistral": "</s>"}


class Model:
    """A template's dialect, and what a test needs to speak to it in text."""

    def __init__(self, name, template=None, call_format=None, tools=TOOLS, stops=None, **data_settings):
        self.chat = template_chat(name, template, **data_settings)
        self.tokenizer = self.chat.tokenizer
        if name == "glm4moe":
            add_response_schema(self.tokenizer)
        call_format = call_format or ("hermes" if name in WITHOUT_TOOLS else "auto")
        self.dialect = Dialect(self.chat, call_format, stops or template_stops(name), tools)
        self.answer_end = self.call_end = next((end for start, end in ENDS.items() if name.startswith(start)), None)
        if name.startswith("gemma4"):
            self.answer_end, self.call_end = "<turn|>", "<|tool_response>"
        if name == "glm4moe":
            self.answer_end, self.call_end = "<|user|>", "<|observation|>"

    def ids(self, text):
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def render(self, *messages, tools=TOOLS):
        return self.chat.render_messages([QUESTION, *messages], tools)

    def read(self, text, is_cut_off=False, tools=TOOLS):
        return self.dialect.read_turn(self.ids(text), self.ids(self.render()), tools, is_cut_off)

    def reply(self, last, *replies, turn=None):
        return self.dialect.reply_tokens(self.ids(last)[-1], turn or {"role": "assistant", "content": ""}, replies)

    def reply_text(self, last, *replies, turn=None):
        return self.tokenizer.decode(self.reply(last, *replies, turn=turn))

    def turn_text(self, message):
        """Returns what a model would sample to write the message, as the template spells it."""
        whole = self.render(message, result("RESULT")).partition("RESULT")[0]
        openings = ("<tool_call>", "<|tool_call>", "[TOOL_CALLS]", '{"name"')
        turn = whole.partition(QUESTION["content"])[2]
        start = min(turn.index(opening) for opening in openings if opening in turn)
        thought = "Hm.\n</think>\n\n" if self.render().endswith("<think>\n") else ""
        return thought + turn[start : turn.index(self.call_end, start)] + self.call_end


model = cache(Model)


def result(content, name="lookup"):
    return {"role": "tool", "name": name, "content": content}


def user(content):
    return {"role": "user", "content": content}


def calling(*all_arguments):
    calls = [{"type": "function", "function": {"name": "lookup", "arguments": each}} for each in all_arguments]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def ids_after_turn(speaker, whole, end):
    """Returns the ids of a whole rendering that follow the end of the turn that holds "75001"."""
    ids = speaker.ids(whole)
    turns_before = whole.partition("75001")[0].count(end)
    ends = [index for index, token in enumerate(ids) if (token,) == speaker.ids(end)]
    return ids[ends[turns_before] + 1 :]


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_call_that_the_template_wrote_is_read_back_with_its_types(name):
    speaker = model(name)
    message = speaker.read(speaker.turn_text(calling(ARGUMENTS)))
    assert (message["content"], message["tool_calls"]) == ("", calling(ARGUMENTS)["tool_calls"])
    assert speaker.dialect.shows_tools and speaker.dialect.extra_stop_tokens == ()


@pytest.mark.parametrize("name", KNOWN_TO_TRL)
def test_turns_are_read_as_trl_reads_them(name):
    speaker = Model(name)
    add_response_schema(speaker.tokenizer)
    call = speaker.turn_text(calling(ARGUMENTS)).removeprefix("Hm.\n</think>\n\n")
    turns = [call, f"Let me see.\n{call}", f" It is 417.\n{speaker.answer_end}", "It is cut o", speaker.answer_end]
    turns.append(speaker.turn_text(calling({"name": "a\nb", "count": "7", "other": "1"})))
    turns.append(speaker.turn_text(calling({})))
    if name == "gemma4":
        turns += [f"<|channel>thought\nHm.\n<channel|>{turn}" for turn in turns]
    elif name == "qwen3_5_think":
        turns += [f"Hm.\n</think>\n\n{turn}" for turn in turns[:5]]
    else:
        turns += [f"<think>\nHm.\n</think>\n\n{turn}" for turn in turns] + ["<think>\nStill thinking"]
    for turn in turns:
        ours = speaker.read(turn)
        theirs = parse_response(speaker.tokenizer, list(speaker.ids(turn)), list(speaker.ids(speaker.render())), TOOLS)
        if "reasoning_content" in theirs:
            # TRL leaves the stop token in a thought that was never closed.
            theirs["reasoning_content"] = theirs["reasoning_content"].removesuffix(speaker.answer_end).strip()
        assert {key: part for key, part in ours.items() if part} == {key: part for key, part in theirs.items() if part}


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_result_has_the_ids_of_the_whole_rendering(name):
    speaker = model(name)
    for text in TEXTS:
        whole = speaker.render(calling(ARGUMENTS), result(text))
        assert speaker.reply(speaker.call_end, result(text)) == ids_after_turn(speaker, whole, speaker.call_end)


@pytest.mark.parametrize("name", WITH_TOOLS + WITHOUT_TOOLS)
def test_a_games_reply_has_the_ids_of_the_whole_rendering(name):
    speaker = model(name, tools=())
    for text in TEXTS:
        whole = speaker.render({"role": "assistant", "content": "75001"}, user(text), tools=None)
        assert speaker.reply(speaker.answer_end, user(text)) == ids_after_turn(speaker, whole, speaker.answer_end)


@pytest.mark.parametrize("name", [*KNOWN_TO_TRL, "glm4moe"])
def test_a_result_has_the_ids_of_trls_suffix(name):
    speaker = model(name)
    trainer = SimpleNamespace(
        _is_vlm=False,
        processing_class=speaker.tokenizer,
        _tokenizer=speaker.tokenizer,
        # TRL swaps a template that rewrites earlier turns for one that does not.
        chat_template=template_text("qwen3_training") if name == "qwen3" else None,
        chat_template_kwargs={},
        eos_token_ids=template_stops(name),
    )
    expected = trl.GRPOTrainer._get_tool_suffix_ids(trainer, [result("417")])
    assert list(speaker.reply(speaker.call_end, result("417"))) == expected


def test_lost_newline_the_reply_begins_with_the_one_after_the_end_of_turn():
    expected = "\n<|im_start|>user\n<tool_response>\n417\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    assert model("qwen2_5").reply_text("<|im_end|>", result("417")) == expected


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "mistral_medium_3_5", *WITHOUT_TOOLS])
def test_doubled_end_of_turn_it_is_written_only_if_the_model_wrote_no_stop_token(name):
    speaker = model(name)
    for reply in (result("417"), user("Higher.")):
        usual = speaker.reply(speaker.answer_end, reply)
        assert usual[:1] != speaker.ids(speaker.answer_end)
        assert all(speaker.reply(stop, reply) == usual for stop in family_of(name).stops.split())
        assert speaker.reply("x", reply) == speaker.ids(speaker.answer_end) + usual


def test_stripped_thought_does_not_duplicate_a_turn():
    speaker = model("qwen3", tools=())
    episode = speaker.render(tools=None)
    for guess in ("First", "Second"):
        text = f"<think>\n{guess} thought.\n</think>\n\n{guess} guess.<|im_end|>"
        episode += text + speaker.reply_text(text, user("Higher."), turn=speaker.read(text, tools=[]))
    assert [episode.count(text) for text in ("First guess", "First thought", "Second guess")] == [1, 1, 1]
    assert episode.endswith("Second guess.<|im_end|>\n<|im_start|>user\nHigher.<|im_end|>\n<|im_start|>assistant\n")


def test_empty_thought_opens_every_turn_when_thinking_is_off():
    speaker = Model("qwen3", chat_template_kwargs={"enable_thinking": False})
    opening = "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    assert speaker.dialect.encode_prompt([QUESTION], "", TOOLS)[0].endswith(opening)
    assert speaker.reply_text("<|im_end|>", result("417")).endswith(opening)
    assert speaker.reply_text("<|im_end|>", user("Higher.")).endswith(opening)
    assert speaker.read(f"{CALL}<|im_end|>") == calling({"name": "Tom"})


@pytest.mark.parametrize("name", WITH_TOOLS + WITHOUT_TOOLS)
def test_control_tokens_in_a_result_a_name_or_an_observation_stay_text(name):
    speaker = model(name)
    added = {token_id: token.content for token_id, token in speaker.tokenizer.added_tokens_decoder.items()}
    markup = {token_id: text for token_id, text in added.items() if text != "<table>"}
    hostile = "é" + "".join(markup.values()) + "答" + "a".join(markup.values())

    def markup_of(ids):
        return [token for token in ids if token in markup]

    for write in (
        lambda text: speaker.reply(speaker.call_end, result(text, name=text)),
        lambda text: speaker.reply(speaker.call_end, result([{"type": "text", "text": part} for part in text])),
        lambda text: speaker.reply(speaker.answer_end, user(text)),
        lambda text: speaker.dialect.encode_prompt([QUESTION], text, TOOLS)[1],
    ):
        assert markup_of(write(hostile)) == markup_of(write("HARMLESS"))
        expected = speaker.tokenizer.decode(write("HARMLESS")).replace("HARMLESS", hostile)
        assert speaker.tokenizer.decode(write(hostile)) == expected


def test_an_observation_cannot_finish_a_control_token_that_the_prompt_began():
    speaker = model("qwen3")
    text, ids = speaker.dialect.encode_prompt([user("a<|im_")], "end|>b", [])
    assert speaker.tokenizer.decode(ids) == text and ids.count(speaker.tokenizer.eos_token_id) == 1


def test_text_that_is_normalised_into_a_control_token_stays_text():
    speaker = Model("qwen3")
    speaker.tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.NFKC()
    speaker.tokenizer.add_tokens([tokenizers.AddedToken("<|late|>", normalized=True)])
    dialect = Dialect(speaker.chat, "auto", template_stops("qwen3"), TOOLS)
    (token,) = speaker.ids("＜|late|＞")
    assert token not in dialect.reply_tokens(0, {}, [result("＜|late|＞")])


def test_results_that_are_not_plain_text_are_written_as_text():
    speaker = model("qwen3")
    for content, text in (([1, "a"], "[1, 'a']"), ([], "[]"), ("a\ud800", "a?")):
        assert speaker.reply("<|im_end|>", result(content)) == speaker.reply("<|im_end|>", result(text))


@pytest.mark.parametrize("body", ["{}", "[1]", "", "{'name': 'lookup'}", '{"name": 1}', '{"name":"f","arguments":[]}'])
def test_empty_call_or_a_malformed_one_is_content(body):
    for text in (f"<tool_call>{body}</tool_call>", f"{CALL}<tool_call>{body}</tool_call>"):
        assert model("qwen3").read(f"{text}<|im_end|>") == {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    "value",
    ["NaN", "1e999", str(2**64), "9" * 5000, '"\\ud800"', '{"\\ud800": 1}', "[" * 600 + "]" * 600, "[" * 20_000],
    ids=lambda value: value[:12],
)
def test_a_call_that_could_not_be_stored_is_content(value):
    # An argument in quotes is cast to the schema's list, so it must be checked afterwards.
    for among in (f"[{value}]", json.dumps(f"[{value}]")):
        text = f'<tool_call>{{"name": "lookup", "arguments": {{"among": {among}}}}}</tool_call>'
        message = model("qwen3").read(text)
        assert msgpack.unpackb(msgpack.packb(message)) == json.loads(json.dumps(message, allow_nan=False))
        if among.startswith("["):
            assert message == {"role": "assistant", "content": text}


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "llama3_1", "gemma4", "mistral_medium_3_5", "glm4moe"])
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_any_damage_to_a_call_gives_a_message_that_can_be_stored_and_answered(name, data):
    speaker = model(name)
    turn = list(speaker.ids(speaker.turn_text(calling(ARGUMENTS))))
    start = data.draw(st.integers(0, len(turn)))
    tokens = st.sampled_from(turn) | st.integers(0, len(speaker.tokenizer) + 5)
    turn[start : start + data.draw(st.integers(0, 8))] = data.draw(st.lists(tokens, max_size=4))
    message = speaker.dialect.read_turn(turn, [], TOOLS, False)
    assert isinstance(message["content"], str)
    assert msgpack.unpackb(msgpack.packb(message)) == json.loads(json.dumps(message, allow_nan=False))
    if results := [result("417", call["function"]["name"]) for call in message.get("tool_calls", [])]:
        assert "417" in speaker.tokenizer.decode(speaker.dialect.reply_tokens(turn[-1], message, results))


@pytest.mark.parametrize("name", [name for name in WITH_TOOLS if not name.startswith("llama")])
def test_parallel_calls_are_all_read_and_answered_in_order(name):
    speaker = model(name)
    turn = calling({"name": "Tom"}, {"name": "75001"})
    assert speaker.read(speaker.turn_text(turn))["tool_calls"] == turn["tool_calls"]
    results = [result("417"), result("238")]
    expected = ids_after_turn(speaker, speaker.render(turn, *results), speaker.call_end)
    assert speaker.reply(speaker.call_end, *results, turn=turn) == expected


def test_parallel_calls_of_gemma_4_are_answered_under_their_own_names():
    text = model("gemma4").reply_text("<|tool_response>", result("1", "first"), result("2", "second"))
    assert text.startswith("response:first{") and "<|tool_response>response:second{" in text


def test_parallel_calls_are_content_for_llama_yet_several_results_can_be_written():
    speaker = model("llama3_1")
    call = '{"name": "lookup", "parameters": {"name": "Tom"}}'
    assert speaker.read(f"{call}; {call}<|eot_id|>") == {"role": "assistant", "content": f"{call}; {call}"}
    assert speaker.read(f"<|python_tag|>{call}<|eom_id|>") == calling({"name": "Tom"})
    assert "tool_calls" not in speaker.read('{"name": "Tom", "age": 3}<|eot_id|>')
    results = [result("417"), result("238")]
    expected = ids_after_turn(speaker, speaker.render(calling(ARGUMENTS), *results), "<|eot_id|>")
    assert speaker.reply("<|eot_id|>", *results, turn=calling({}, {})) == expected


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_cut_turn_or_a_call_without_its_end_runs_no_call(name):
    speaker = model(name)
    call = speaker.turn_text(calling(ARGUMENTS)).removesuffix(speaker.call_end)
    unclosed = speaker.tokenizer.decode(speaker.ids(call.rstrip())[:-1])
    for message in (speaker.read(call, True), speaker.read(unclosed, True), speaker.read(unclosed + speaker.call_end)):
        assert "tool_calls" not in message and "75001" in message["content"]


def test_a_call_inside_a_thought_is_part_of_the_thought():
    expected = {"role": "assistant", "content": "No.", "reasoning_content": CALL}
    assert model("qwen3").read(f"<think>{CALL}</think>No.<|im_end|>") == expected
    assert model("qwen3_5_think").read(f"{CALL}</think>No.<|im_end|>") == expected


def test_a_games_turn_is_its_whole_text_without_control_tokens():
    text = f"<think>Hm.</think> [5] {CALL}"
    message = model("qwen3", tools=()).read(f"<|im_start|>{text}<|im_end|>", tools=[])
    assert message == {"role": "assistant", "content": text}


def test_gemma_4s_stop_tokens_include_the_one_that_opens_a_result():
    eos, end_of_turn, opens_result = template_stops("gemma4")
    assert Model("gemma4", stops=(eos,)).dialect.extra_stop_tokens == (end_of_turn, opens_result)
    assert Model("gemma4", stops=(eos, end_of_turn), tools=[]).dialect.extra_stop_tokens == ()
    speaker = Model("gemma4", stops=(eos, end_of_turn))
    assert speaker.dialect.extra_stop_tokens == (opens_result,)
    response = 'response:lookup{value:<|"|>417<|"|>}<tool_response|>'
    assert speaker.reply_text("<|tool_response>", result("417")) == response
    assert speaker.reply_text("<turn|>", result("417")) == f"<|tool_response>{response}"


def test_mistrals_older_list_of_calls_is_answered_with_the_models_own_ids():
    template = (
        "{{ tools | tojson if tools }}{% for m in messages %}{% if m.tool_calls %}[TOOL_CALLS] ["
        "{% for call in m.tool_calls %}{{ dict(call.function, id=call.id) | tojson }}{{ ', ' if not loop.last }}"
        "{% endfor %}]</s>{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id }}: {{ m.content }}[/TOOL_RESULTS]"
        "{% elif m.role == 'user' %}[INST]{{ m.content }}[/INST]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    speaker = Model("mistral", template)
    turn = speaker.read('[TOOL_CALLS] [{"name": "lookup", "id": "abcDEF123"}, {"name": "lookup", "id": "</"}]</s>')
    expected = "[TOOL_RESULTS]abcDEF123: 1[/TOOL_RESULTS][TOOL_RESULTS]call00001: 2[/TOOL_RESULTS]"
    assert speaker.reply_text("</s>", result("1"), result("2"), turn=turn) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("smollm2", "\n<|im_start|>tool\n1<|im_end|>\n<|im_start|>tool\n2<|im_end|>\n<|im_start|>assistant\n"),
        ("gemma3", "\n<start_of_turn>user\n1\n\n2<end_of_turn>\n<start_of_turn>model\n"),
        ("gemma4", "\n<|turn>user\n1\n\n2<turn|>\n<|turn>model\n"),
    ],
)
def test_hermes_works_on_a_template_that_does_not_write_it(name, expected):
    speaker = Model(name, call_format="hermes")
    assert speaker.dialect.shows_tools == (name == "gemma4")
    assert speaker.read(CALL + CALL + speaker.answer_end) == calling({"name": "Tom"}, {"name": "Tom"})
    assert speaker.reply_text(speaker.answer_end, result("1"), result("2")) == expected


def test_an_edited_template_is_still_recognised():
    speaker = Model("qwen3", template_text("qwen3").replace("# Tools", "# Aids").replace("tool_response", "result"))
    assert speaker.read(f"{CALL}<|im_end|>") == calling({"name": "Tom"})
    assert "<result>\n417\n</result>" in speaker.reply_text("<|im_end|>", result("417"))


def test_a_template_without_an_end_token_is_continued_with_its_own_words():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}assistant:"
    assert Model("qwen3", template, tools=[]).reply_text("x", user("Higher.")) == "\n\nuser: Higher.\n\nassistant:"


@pytest.mark.parametrize(
    ("name", "template", "problem"),
    [
        ("smollm2", None, "does not show tools"),
        ("gemma3", None, "does not show tools"),
        ("qwen3", "{{ tools }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}", "does not write calls"),
        ("glm4_7", None, "cannot read"),
    ],
)
def test_tools_that_the_template_cannot_serve_are_refused(name, template, problem):
    with pytest.raises(PacelineError, match=f"{problem}.*env.call_format=hermes.*data.chat_template"):
        Model(name, template, "auto")


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        (None, "no chat template"),
        ("{{ messages[0].content }}", "leaves out"),
        ("{{ raise_exception('One turn only') }}", "One turn only"),
    ],
)
def test_a_template_that_cannot_write_a_reply_is_refused(template, problem):
    chat = template_chat("qwen3")
    chat.tokenizer.chat_template = template
    with pytest.raises(PacelineError, match=f"{problem}.*data.chat_template"):
        Dialect(chat, "hermes", template_stops("qwen3"), [])


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gemma4", *WITHOUT_TOOLS])
def test_an_observation_is_appended_to_the_last_message(name):
    speaker = Model(name, system_prompt="Be brief.")
    for text in TEXTS:
        messages = [{"role": "system", "content": "Be brief."}, user(f"Play. {text}")]
        expected = speaker.tokenizer.apply_chat_template(messages, TOOLS, tokenize=False, add_generation_prompt=True)
        prompt = [user("Play. ")]
        assert speaker.dialect.encode_prompt(prompt, text, TOOLS) == (expected, speaker.ids(expected))
        assert prompt == [user("Play. ")]


def test_an_observation_is_one_more_part_of_a_list_or_the_whole_prompt():
    encode = model("gemma3").dialect.encode_prompt
    assert (
        encode([user([{"type": "text", "text": "a"}])], "b", []) == encode([], "ab", []) == encode([user("a")], "b", [])
    )


def test_a_dialect_works_the_same_after_pickling():
    speaker = model("gemma4")
    copy = pickle.loads(pickle.dumps(speaker.dialect))
    turn = speaker.ids(speaker.turn_text(calling(ARGUMENTS)))
    assert copy.read_turn(turn, [], TOOLS, False) == calling(ARGUMENTS)
    assert copy.reply_tokens(turn[-1], {}, [result("<turn|>")]) == speaker.reply("<|tool_response>", result("<turn|>"))


def test_importing_a_dialect_loads_no_framework():
    code = "import sys, rollout.environments.dialect; print({'ray', 'jax', 'torch'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
