# python run.py quickstart-tools
#
# SmolLM2-135M learns to call a tool that looks up a person's number, and then to repeat the result.
# docs/recipes.md has the measured result.
run_name: quickstart-tools
steps: 20

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: shipped:lookup/train.jsonl
  eval: shipped:lookup/test.jsonl
  max_prompt_tokens: 96

env:
  factory: paceline.recipes.lookup.task:Directory
  # This model's chat template has no form for calls. The prompts show it this one.
  call_format: hermes
  max_turns: 2

rewards:
  functions: [paceline.recipes.lookup.task:says_the_number]
  correctness: says_the_number

rl:
  prompts_per_step: 8
  group_size: 4

optimizer:
  learning_rate: 2.0e-5

rollout:
  max_new_tokens: 64
  # Rare mistakes, such as a misspelt name, then come up often enough to learn from.
  temperature: 1.25

learner:
  # A row then holds a whole group, which computes its prompt once.
  micro_batch_tokens: 288
  remat: false

eval:
  temperature: 1.0
