env:
  id: CartPole-v1
  kwargs: {}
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
  processes: 1
  groups: auto
  timeout_seconds: 60.0
  startup_seconds: 300.0
  max_restarts: 3
  launcher: local
  listen: null
  insecure: false
policy:
  network: mlp
  network_kwargs:
    hidden:
    - 8
  recurrent: "none"
  recurrent_size: 64
  normalize_observations: true
  critic_only: []
  image_layout: auto
  load: null
algorithm:
  name: ppo
  lr:
  - - 0
    - 0.01
  - - 8000
    - 0.001
  kl_target: null
  adam_epsilon: 1e-05
  gamma: 0.99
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
master: null
eval:
  every_steps: 2000
  episodes: 3
  greedy: false
  max_steps: 100000
  env: {}
run:
  dir: null
  seed: 0
  steps: 4000
  seconds: null
  stop_at_return: null
  return_window: 10
  device: auto
  deterministic: false
  checkpoint_seconds: 60.0
  keep_every_steps: 3000
  callbacks: []
