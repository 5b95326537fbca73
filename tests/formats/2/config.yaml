env:
  id: CartPole-v1
  kwargs: {}
  wrappers: []
  count: 4
  tensor: auto
  action_bound: null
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
  processes: 1
  groups: auto
  timeout_seconds: 60.0
  startup_seconds: 300.0
  max_restarts: auto
  launcher: local
  ray_address: null
  listen: null
  keys: null
  insecure: false
policy:
  kind: actor_critic
  class: null
  kwargs: {}
  network: mlp
  network_kwargs:
    hidden:
    - 8
  share_network: auto
  distribution: auto
  distribution_kwargs: {}
  log_std_init: 0.0
  critics: null
  recurrent: "none"
  recurrent_size: 64
  normalize_observations: true
  observation_clip_range: 10.0
  critic_only: []
  image_layout: auto
  encoding_version: 2
  load: null
  load_name: null
  load_strict: true
  freeze: []
policies: {}
algorithm:
  name: ppo
  lr:
  - - 0
    - 0.01
  - - 8000
    - 0.001
  optimizer: adam
  optimizer_kwargs: {}
  parameter_groups: []
  adam_epsilon: 1e-05
  gamma: 0.99
  kl_target: null
  segment_steps: 32
  batch_size: 128
  minibatch_size: 256
  epochs: 4
  max_lag: 1
  entropy_coef: 0.01
  value_coef: 0.5
  max_grad_norm: 0.5
  normalize_returns: true
  gae_lambda: 0.95
  clip: 0.2
demonstrations: null
master: null
eval:
  every_steps: 2000
  episodes: 3
  greedy: false
  max_steps: 100000
  env: {}
  random: []
  best_by: return_mean
  video: false
run:
  dir: null
  seed: 0
  steps: 4000
  seconds: null
  stop_at_return: null
  return_window: 10
  device: auto
  cores: auto
  precision: auto
  compile: auto
  deterministic: false
  checkpoint_seconds: 60.0
  keep_every_steps: 3000
  callbacks: []
