# An adversary learns to push a frozen victim away from its goal. Needs the `multi-agent` extra.
# As it stands the victim is untrained. To train one first, and then attack it:
#
#   simmaster train --config adversary.yaml run.dir=victim policies.victim.train=true policies.adversary.train=false
#   simmaster train --config adversary.yaml policies.victim.load=victim
#
# docs/results.md has what it reaches.
env:
  id: mpe/simple_push-v3
policies:
  adversary: {agents: "adversary_*"}
  victim: {agents: "agent_*", train: false}
algorithm:
  gamma: 0.95
  segment_steps: 25
  epochs: 5
run:
  steps: 2e5
  return_window: 500
