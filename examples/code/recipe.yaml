# python run.py recipe.yaml
#
# The model writes a Python function, and is rewarded if it passes the row's tests in the sandbox.
# This needs the sandbox extra. It shows the parts of such a task, and has no measured result.
# To try the reward without a model: paceline score answers.jsonl recipe.yaml
run_name: code
epochs: 2

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: tasks.jsonl
  eval_fraction: 0.25
  template: "Write a Python function `{{signature}}` that returns {{returns}}."
  system_prompt: Answer with one block of Python code.

rewards:
  functions: [unit_tests]

env:
  timeout_s: 2

rl:
  prompts_per_step: 3
  group_size: 8

optimizer:
  learning_rate: 1.0e-5

rollout:
  max_new_tokens: 128
