env:
  id: format_toys:Steer
  kwargs:
    spaces: vector
  wrappers: []
  count: 4
  atari:
    size: 84
    stack: 4
    frame_skip: 4
    noop_max: 30
    sticky_actions: null
    clip_rewards: false
    life_loss: false
  params: {}
  info_keys: []
  observation_space: null
  action_space: null
simulators:
  processes: 0
  groups: auto
  timeout_seconds: 60.0
  startup_seconds: 300.0
  max_restarts: 3
  launcher: local
  ray_address: null
  listen: null
  keys: null
  insecure: false
policy:
  network: mlp
  network_kwargs:
    hidden:
    - 4
  recurrent: lstm
  recurrent_size: 2
  normalize_observations: true
  observation_clip_range: 10.0
  critic_only: []
  image_layout: auto
  load: null
  load_name: null
policies: {}
algorithm:
  name: ppo
  lr: 0.01
  kl_target: null
  adam_epsilon: 1e-05
  gamma: 0.99
  segment_steps: 4
  batch_size: 16
  minibatch_size: 256
  epochs: 2
  max_lag: 1
  entropy_coef: 0.0
  value_coef: 0.5
  max_grad_norm: 0.5
  normalize_returns: true
  gae_lambda: 0.95
  clip: 0.2
master: null
eval: null
run:
  dir: null
  seed: 0
  steps: 128
  seconds: null
  stop_at_return: null
  return_window: 100
  device: auto
  precision: auto
  deterministic: false
  checkpoint_seconds: 60.0
  keep_every_steps: null
  callbacks: []
