"""What a remote host's workers are told of the policy."""

import gymnasium

from simmaster.config.loading import load_config
from simmaster.envs.multiagent.policy_mapping import PolicyMapping
from simmaster.policy.factory import build_for_loading
from simmaster.remote.experiment import RemoteExperiment, experiment_for_remote_hosts
from simmaster.spaces.description import Spaces


def test_a_worker_can_build_a_policy_that_was_loaded_by_name():
    keys = {"algorithm.name": "finite_differences", "policy": {"load": "old", "load_name": "hunter"}}
    config, env = load_config({"env.id": "CartPole-v1", **keys}), gymnasium.make("CartPole-v1")
    spaces = Spaces(env.observation_space, env.action_space)
    sent = experiment_for_remote_hosts(config, PolicyMapping({"default": spaces}, None, {}), 0, {})
    settings = build_for_loading(spaces, RemoteExperiment.read(sent).config([]).policy).settings
    assert (settings.load, settings.load_name) == (None, None)
