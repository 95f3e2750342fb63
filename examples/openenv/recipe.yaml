# python server.py &
# python run.py recipe.yaml
#
# An OpenEnv server sets the task, answers the model's calls and grades its last turn. If the server is not on this
# machine, set DIRECTORY_URL. This needs `pip install openenv`.
# It shows the parts of a task on a server, and has no measured result.
run_name: openenv
steps: 20

model:
  name: Qwen/Qwen2.5-0.5B-Instruct

data:
  max_prompt_tokens: 192

env:
  factory: client.py:RemoteDirectory
  max_turns: 3

rewards:
  functions: [client.py:graded]

rl:
  prompts_per_step: 4
  group_size: 8

optimizer:
  learning_rate: 5.0e-6

rollout:
  max_new_tokens: 128
