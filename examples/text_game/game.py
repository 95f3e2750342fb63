"""TextArena's game of guessing a number, as an environment. Each of the model's turns goes to `step`."""

import textarena

PLAYER = 0


class Game:
    def __init__(self) -> None:
        # The raw form of a game gives only its new messages. The others repeat the whole history at each turn.
        self._game = textarena.make("GuessTheNumber-v0-raw", max_turns=5)

    def reset(self, seed: int) -> str:
        """Returns the rules, which become the prompt. A group's episodes get one seed, and so the same number."""
        self._game.reset(num_players=1, seed=seed)
        return self._news()

    def step(self, text: str) -> tuple[str, float, bool]:
        """Returns the game's reply, the reward, and whether the game is over."""
        is_over, _ = self._game.step(text)
        if not is_over:
            return self._news(), 0.0, False
        rewards, _ = self._game.close()
        return "", rewards[PLAYER], True

    def _news(self) -> str:
        _, messages = self._game.get_observation()
        return "\n".join(text for sender, text, _ in messages if sender != PLAYER)
