# paceline manifests qwen3-30b-a3b-v7x output_dir=gs://my-bucket/runs --image my-image
#
# Qwen3-30B-A3B, a mixture of experts, on GSM8K (Cobbe et al., 2021), on one v7x slice of four hosts. Two are the
# learner's, and the other two hold four samplers each. It has never run on a TPU, so there is no score to expect.
run_name: qwen-30b-a3b
steps: 200

model:
  name: Qwen/Qwen3-30B-A3B

data:
  train: openai/gsm8k
  eval: openai/gsm8k
  subset: main
  max_prompt_tokens: 256
  chat_template_kwargs:
    enable_thinking: false

rl:
  prompts_per_step: 128
  group_size: 8
  # The samplers work on the next step while the learner takes this one.
  max_lag: 1

optimizer:
  learning_rate: 1e-6
  warmup_steps: 10

rollout:
  max_new_tokens: 768

eval:
  every: 50
  prompts: 1319

checkpoint:
  every: 0
  every_minutes: 10

cluster:
  accelerator: tpu7x
  topology: 2x2x4
  scorers: 16
