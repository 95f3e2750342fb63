import json

import pytest

from policy.errors import PacelineError
from rollout.sources import load_rows

CLEAN = '{"question": "Zoë has 3", "answer": "007"}\n{"question": "b", "answer": "8"}\n'
ROWS = [{"question": "Zoë has 3", "answer": "007"}, {"question": "b", "answer": "8"}]


def load(source, subset=None, split="train"):
    return list(load_rows("data.train", str(source), subset, split))


@pytest.mark.parametrize(
    "content",
    [CLEAN, "\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), CLEAN.replace("\n", "\n\n"), CLEAN.rstrip()],
    ids=["clean", "byte-order mark", "CRLF", "blank lines", "no last newline"],
)
def test_files_as_people_save_them(tmp_path, content):
    file = tmp_path / "my rows [1].jsonl"
    file.write_bytes(content.encode())
    assert load(file) == ROWS


def test_values_stay_as_they_were_written(tmp_path):
    rows = [{"answer": value} for value in ("007", 8, 1e-12, "true", "2020-01-01", 12345678901234567, "a\u2028b")]
    (tmp_path / "train.jsonl").write_text(
        "\n".join(json.dumps(row, ensure_ascii=False) for row in [*rows, {"level": 1}])
    )
    assert load(tmp_path) == [row | {"level": None} for row in rows] + [{"answer": None, "level": 1}]


def test_a_file_that_changed_is_read_again(tmp_path):
    file = tmp_path / "rows.jsonl"
    for answer in ("8", "9"):
        file.write_text(CLEAN.replace("8", answer))
        assert load(file)[1]["answer"] == answer


def test_globs_folders_and_shipped_files(tmp_path):
    (tmp_path / "train.jsonl").write_text(CLEAN * 2)
    (tmp_path / "test.jsonl").write_text(CLEAN)
    assert load(tmp_path / "*.jsonl") == ROWS * 3
    assert load(tmp_path, subset="main") == ROWS * 2
    assert load(tmp_path, split="test") == ROWS
    assert len(load("shipped:sums/test.jsonl")) == 100
    with pytest.raises(PacelineError, match=r"valid.*data\.train_split"):
        load(tmp_path, split="valid")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.jsonl", None, "no such file"),
        ("rows.jsonl", b"", "is empty"),
        ("rows.jsonl", b"\n\n", "is empty"),
        ("rows.jsonl", CLEAN.encode() + b'{"question": "c",}\n', "line 3 of .* is not valid JSON"),
        ("rows.jsonl", CLEAN.encode() + b"3\n", "line 3 of .* is not a JSON object"),
        ("rows.jsonl", CLEAN.encode("cp1252"), "is not UTF-8"),
        ("rows.jsonl", CLEAN.encode("utf-16"), "is not UTF-8"),
        ("rows.xlsx", b"PK", "is not a .jsonl file"),
    ],
)
def test_files_that_cannot_be_read(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(PacelineError, match=message):
        load(tmp_path / name)
