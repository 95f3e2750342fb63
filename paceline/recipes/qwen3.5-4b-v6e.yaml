# paceline manifests qwen3.5-4b-v6e output_dir=gs://my-bucket/runs --image my-image
#
# The language model of Qwen3.5-4B on GSM8K (Cobbe et al., 2021), on the eight chips of one v6e host. Four are the
# learner's, and four samplers have one each. It has never run on a TPU, so there is no score to expect.
run_name: qwen35-4b
steps: 200

model:
  name: Qwen/Qwen3.5-4B

data:
  train: openai/gsm8k
  eval: openai/gsm8k
  subset: main
  max_prompt_tokens: 256
  chat_template_kwargs:
    enable_thinking: false

rl:
  prompts_per_step: 64
  group_size: 8
  # The samplers work on the next step while the learner takes this one.
  max_lag: 1

optimizer:
  learning_rate: 1e-6
  warmup_steps: 10

rollout:
  max_new_tokens: 768
  # Each episode that runs has room set aside for its recurrent states. With this many, a whole step runs at once.
  concurrent_episodes: 128

eval:
  every: 50
  prompts: 1319

checkpoint:
  every: 0
  every_minutes: 10

cluster:
  accelerator: v6e
  topology: 2x4
  scorers: 8
