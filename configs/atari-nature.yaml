# The standard Atari protocol and network (Mnih et al. 2015), for comparing with papers, and PPO's usual
# settings, but with each batch of 1,024 from 32 environments rather than 8.
# docs/results.md says what is known of its result.
#
# Protocol: no sticky actions, as in NoFrameskip-v4 (`env.atari.sticky_actions=0.25` gives v5's), up to 30 no-ops
# at the start, 84×84×4 frames, skip 4. Learning sees clipped rewards and a lost life as an ending; scores are raw.
env:
  id: ALE/Pong-v5
  count: 32
  atari:
    sticky_actions: 0
policy:
  network: nature_cnn
algorithm:
  lr: [[0, 2.5e-4], [1e7, 0]]
  segment_steps: 32
  minibatch_size: 256
  epochs: 4
  clip: 0.1
run:
  steps: 1e7
