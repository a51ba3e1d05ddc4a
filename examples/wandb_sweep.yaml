# From the repository's root: `wandb sweep examples/wandb_sweep.yaml`, then the `wandb agent` command that it prints.
program: examples/own_method.py
method: random
metric:
  name: protocol/success_once
  goal: maximize
parameters:
  env_id:
    value: PushCube-v1
  track:
    value: true
  anneal_lr:
    values: [true, false]
  frames:
    values: [1, 2, 4]
  learning_rate:
    distribution: log_uniform_values
    min: 0.0003
    max: 0.005
