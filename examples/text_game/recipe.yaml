# python run.py recipe.yaml
#
# The model guesses a number, and the game answers "higher" or "lower". The game writes the prompt and gives the
# reward, so there is no data set and no reward function. This needs `pip install textarena`.
# It shows the parts of a text game, and has no measured result.
run_name: text-game
steps: 20

model:
  name: Qwen/Qwen2.5-0.5B-Instruct

data:
  max_prompt_tokens: 192

env:
  factory: game.py:Game

rl:
  prompts_per_step: 4
  group_size: 8

optimizer:
  learning_rate: 5.0e-6

rollout:
  max_new_tokens: 256
