# python run.py recipe.yaml
#
# The model may call a calculator, and is rewarded if its last turn has the right number.
# It shows the parts of a task with a tool, and has no measured result.
run_name: calculator
epochs: 2

model:
  name: Qwen/Qwen2.5-0.5B-Instruct

data:
  train: problems.jsonl
  eval_fraction: 0.25
  system_prompt: Use the calculator, and then give the answer in \boxed{}.

env:
  tools: [calculator.py:calculate]
  max_turns: 3

rewards:
  functions: [math]

rl:
  prompts_per_step: 3
  group_size: 8

optimizer:
  learning_rate: 5.0e-6

rollout:
  max_new_tokens: 192
