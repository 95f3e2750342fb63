run_name: quickstart
steps: 12

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: shipped:sums/train.jsonl
  eval: shipped:sums/test.jsonl

rl:
  prompts_per_step: 4
  group_size: 8

optimizer:
  learning_rate: 3e-5

rollout:
  max_new_tokens: 24

learner:
  remat: false
