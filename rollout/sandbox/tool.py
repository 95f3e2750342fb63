"""The built-in `python` tool."""

from typing import Any

from rollout.sandbox.pool import Sandbox

SHOWN_CHARACTERS = 2000
"""The model sees this much of the output, and as much of an error. A result uses up `rollout.max_new_tokens`."""

PYTHON_SCHEMA: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": "python",
        "description": (
            "Runs Python code, and returns what it prints and the value of its last expression. Each call starts "
            "afresh, without the variables of earlier calls. Only the standard library can be imported. There are no "
            "files and no network, and time and memory are limited."
        ),
        "parameters": {
            "type": "object",
            "properties": {"code": {"type": "string", "description": "The Python code to run."}},
            "required": ["code"],
        },
    },
}


async def run_python(sandbox: Sandbox, arguments: dict[str, Any], timeout_s: float) -> tuple[str, bool]:
    """Returns the result's text for the model, and whether it is an error. It may raise `SandboxFault`."""
    if not isinstance(arguments, dict) or list(arguments) != ["code"] or not isinstance(arguments["code"], str):
        return "The python tool takes one argument, code, which is a string.", True
    outcome = await sandbox.run(arguments["code"], timeout_s, show_value=True)
    output = _lines(outcome.stdout, outcome.stderr, outcome.value)
    text = _lines(_shortened(output), _shortened(outcome.error))
    return text or "The code ran and printed nothing.", outcome.ending != "finished"


def _lines(*parts: str) -> str:
    return "\n".join(part.rstrip("\n") for part in parts if part.strip())


def _shortened(text: str) -> str:
    """Keeps the beginning and the end of a long text."""
    if len(text) <= SHOWN_CHARACTERS:
        return text
    half = SHOWN_CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters are left out]\n{text[-half:]}"
