run_name: quickstart
steps: 24

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: shipped:sums/train.jsonl
  eval: shipped:sums/test.jsonl

rl:
  prompts_per_step: 4
  group_size: 8

optimizer:
  learning_rate: 2e-5
  schedule: linear

rollout:
  max_new_tokens: 18

learner:
  remat: false
