"""An OpenEnv server that asks for a person's number, lets the client look it up, and grades the answer."""

import random
from typing import Any, Literal

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

PEOPLE = "Ann", "Bob"
NUMBERS = range(100, 1000)


class Move(Action):
    kind: Literal["lookup", "answer"]
    text: str


class Reply(Observation):
    text: str = ""


class Directory(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, episode_id: str | None = None, **options: Any) -> Reply:
        rng = random.Random(seed)
        self._numbers = {person: str(rng.choice(NUMBERS)) for person in PEOPLE}
        self._person = rng.choice(PEOPLE)
        return Reply(text=f"What is {self._person}'s number?")

    def step(self, action: Move, timeout_s: float | None = None, **options: Any) -> Reply:
        if action.kind == "lookup":
            return Reply(text=self._numbers.get(action.text, "Nobody has that name."))
        return Reply(reward=float(self._numbers[self._person] in action.text), done=True)

    @property
    def state(self) -> State:
        return State()


# Each open episode holds a session, and by default a server allows only one.
app = create_fastapi_app(Directory, Move, Reply, max_concurrent_envs=256)

if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=8000)
