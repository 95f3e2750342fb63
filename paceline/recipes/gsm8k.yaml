# python run.py gsm8k
#
# Qwen3-0.6B learns grade-school word problems from GSM8K (Cobbe et al., 2021). Sized for one accelerator host.
# It has not been run at this size, so there is no score to expect. docs/recipes.md has a small version for a CPU.
run_name: gsm8k
steps: 200

model:
  name: Qwen/Qwen3-0.6B

data:
  train: openai/gsm8k
  eval: openai/gsm8k
  subset: main
  max_prompt_tokens: 256
  chat_template_kwargs:
    enable_thinking: false

rl:
  prompts_per_step: 32
  group_size: 8

optimizer:
  learning_rate: 1e-6

rollout:
  max_new_tokens: 512

eval:
  every: 50
  prompts: 1319
