"""A traced script gives a program the arguments that real Bash gives it, and nothing in it is ever run."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline import PacelineError
from paceline.importers.shell import gaps
from paceline.importers.shell.tracer import trace

SCRIPTS = {
    "quotes": r"""a='x  y'; show $a "$a" '$a' \$a "\$a \n" a"b"'c'\ d "" $a"" k="['$a', 'b']" a#b $'1\t2' # no""",
    "lines": 'show a \\\n  b\\\nc "d\ne" \\\n\nshow f 2>&1 </dev/null',
    "defaults": 'e=; s=1; show ${u:-a b} "${u:-a b}" "${e-x}" "${e:-${u:-$s}}" ${s:+y} ${u:+y} "${u+y}" ${n:=5} $n',
    "arrays": """A=(a "b c"  # note
        d=$FROM_OUTSIDE
    ); A+=(e); E=(); show "${A[@]}" ${A[@]} "${A[*]}" "<${A[@]}>" "${E[@]}" ${#A[@]} ${A[1]} $A ${A[@]+"${A[@]}"}""",
    "arithmetic": "n=3; show $((1024 * (n + $n) / 5)) $(( -7 / 2 )) $((-7 % 2)) $((2 ** 5)) $((1 << n))",
    "editing": 'p=/a/B.c.d; show ${p##*/} ${p#*/} ${p%.*} ${p%%.*} ${p//./_} ${p/./} ${p,,} "${p^^}"',
    "arguments": 'show "$@" $* $# "$2"; shift; show "$1"; set -- x; show "$@"',
    "if": """n=2; if [ "$n" -gt 2 ]; then show a; elif [[ $n == [12] && -z "$u" ]]; then show b; else show c; fi
    if ! [ "${u:-1}" != 0 ] || { [ x = y ] || test -n "$n"; }; then show d; fi; [ -z "$n" ] && show e || show f""",
    "case": 'for m in gpu npu2 x; do case "$m" in (a | gpu) show 1;; npu*) show 2\n;; *) show 3; esac; done',
    "loops": """while [[ $# -gt 0 ]]; do show "$1"; shift; done
    for i in 1 2 3; do [ $i = 1 ] && continue; [ $i = 3 ] && break; show $i; done""",
    "functions": 'v=1; f() { local v=2; w=$1; show $v "$@"; return; show no; }; function g { f z; }\ng; show $v $w $1',
    "scopes": 'v=1; (v=2); v=3 true; export x=4 y="5 6"; x+=7; show $v $x "$y"; unset x; show ${x:-0}; exit; show no',
    "outputs": 'show $(echo a  b) "$(basename /x/y)" `dirname /x/y` "$(cd / && pwd)" $(false && echo a || echo b)',
    "documents": "true <<'END'\nshow \"no\nEND\nshow yes",
    "eval": """c="show 'a b' $((1 + 1))"; eval "$c"; $c""",
}


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_the_arguments_are_those_of_real_bash(script, monkeypatch):
    monkeypatch.setenv("FROM_OUTSIDE", "out side")
    arguments = ["one", "t w o"]
    show = "show() { printf '%s\\0' \"$@\"; printf '\\1'; }\n"
    printed = subprocess.run(["bash", "-c", show + script, "-", *arguments], capture_output=True, text=True, check=True)
    expected = [call.split("\0")[:-1] for call in printed.stdout.split("\1")[:-1]]
    assert expected and [call.words[1:] for call in trace(script, "x.sh", arguments).calls] == expected


def last_words(script):
    return trace(script, "x.sh").calls[-1].words[1:]


def test_nothing_is_run_or_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = 'touch a; echo 1 > b; eval "touch c"; bash -c "touch d"; show $(touch e) `touch f` <(touch g)'
    assert list(map(gaps.first_gap, last_words(script))) == ["the output of touch"] * 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("script", "gap"),
    [
        ("n=$(nproc); m=$((n * 2)); show x$m", "the value of $((n * 2))"),
        ("n=$(echo a b | wc -w); show $n", "the output of wc"),
        ("n=1\nif [ -f x ]; then n=2; fi; show $n", "the condition in line 2"),
        ("n=1; case $(uname) in Linux) n=2;; esac; show $n", "the condition in line 1"),
        ("n=1; ((n++)); show $n", "line 1"),
        ("n=1; read -r n; show $n", "line 1"),
        ("n=(1); n[0]=2; show $n", "the element that line 1 assigns"),
        ("n=abc; show ${n:1}", "an operation on $n"),
        ("for f in *.parquet; do show $f; done", "what *.parquet expands to"),
        ('eval "show $NEVER_SET/a"', "$NEVER_SET, which is not set"),
    ],
)
def test_what_only_a_run_could_tell_is_a_gap(script, gap):
    assert list(map(gaps.first_gap, last_words(script))) == [gap]


def test_a_check_that_would_exit_is_taken_to_pass():
    assert last_words("n=1; [ -d x ] || { n=2; exit 1; }; if grep a; then m=3; else m=3; fi; show $n $m") == ["1", "3"]


def test_a_sourced_file_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sizes.sh").write_text("n=4")
    traced = trace('source "$(dirname "$0")/sizes.sh"; . gone.sh; show ${n:-1}', "x.sh")
    assert (traced.calls[0].words, traced.unread_files) == (["show", "4"], ["gone.sh"])


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("a=1\nif true; then b", "line 2, cannot be read as Bash: fi is missing"),
        ("show 'a", "a closing ' is missing"),
        ("while true; do :; done", "steps to follow"),
        ("a=x; while true; do a=$a$a; done", "a value of over"),
        ("f() { f; }; f", "nested too deeply"),
        ("$(" * 5000, "nested too deeply"),
    ],
    ids=["fi", "quote", "endless", "growing", "recursive", "deep"],
)
def test_a_script_that_cannot_be_followed_is_an_error(script, message):
    with pytest.raises(PacelineError, match=message):
        trace(script, "x.sh")


PIECES = [*"\"'`\\(){}[]|&;<>#=$ \n", *"$( $(( ${ [[ ]] << a a= :- @ 1 if then fi for do done case in esac cd".split()]


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=12), st.sampled_from(["", " "]))
def test_any_text_is_traced_or_refused_with_its_name(pieces, blank):
    try:
        assert all(call.words for call in trace(blank.join(pieces), "x.sh").calls)
    except PacelineError as error:
        assert "x.sh" in str(error)
