import sys
from pathlib import Path

import pytest

from simmaster import ConfigError
from simmaster.config.loading import dump_config, load_config
from simmaster.envs.building import probe
from simmaster.envs.from_config import open_builder
from simmaster.envs.group import Experiment

SOURCE = """
import gymnasium
def make():
    env = gymnasium.make("CartPole-v1")
    env.action_space = gymnasium.spaces.Discrete({n})
    return env
"""


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def actions(config, overrides=None):
    with open_builder(load_config(config, overrides).env) as builder:
        return probe(Experiment(builder)).found.action.n


@pytest.mark.parametrize("reference", ["lab/rig.py:make", "lab.rig:make"])
def test_a_reference_is_relative_to_its_config_even_once_saved(reference):
    write("project/lab/rig.py", SOURCE.format(n=7))
    write("project/my.yaml", f"env.id: {reference}")
    write("elsewhere/config.yaml", dump_config(load_config("project/my.yaml")))
    path = list(sys.path)
    assert actions("project/my.yaml") == actions("elsewhere/config.yaml") == 7
    assert sys.path == path


def test_files_of_one_name_are_not_confused_with_each_other_or_a_library():
    for n, path in enumerate(["a/twin.py", "b/twin.py", "c/json.py", "d/my-env.v2.py"], 3):
        write(path, SOURCE.format(n=n))
        assert actions({"env.id": f"{path}:make"}) == n


def test_a_file_beside_the_environment_cannot_hide_the_standard_library():
    write("lab/mine.py", "import colorsys; colorsys.rgb_to_hsv" + SOURCE.format(n=3))
    write("lab/colorsys.py", "")
    sys.modules.pop("colorsys", None)
    assert actions({"env.id": "lab/mine.py:make"}) == 3


def test_a_file_in_a_package_may_import_its_neighbours():
    write("kit/__init__.py", "")
    write("kit/base.py", SOURCE.format(n=4))
    write("kit/main.py", "from .base import make")
    assert actions({"env.id": "kit/main.py:make"}) == 4


def test_a_module_may_register_an_id():
    write("registers.py", SOURCE.format(n=5) + "gymnasium.register('Registered-v0', make)")
    assert actions({"env.id": "registers:Registered-v0"}) == 5


def test_wrappers_apply_in_order_and_are_relative_to_their_config_even_once_saved():
    write(
        "lab/sizes.py",
        "import gymnasium\ndef grow(env, by=1, times=1):\n"
        "    env.action_space = gymnasium.spaces.Discrete(env.action_space.n * times + by)\n    return env",
    )
    write(
        "lab/my.yaml",
        "env:\n  id: CartPole-v1\n  wrappers:\n    - sizes.py:grow\n"
        "    - {id: 'sizes:grow', kwargs: {by: 0, times: 10}}",
    )
    write("elsewhere/config.yaml", dump_config(load_config("lab/my.yaml")))
    assert actions("lab/my.yaml") == actions("elsewhere/config.yaml") == 30


@pytest.mark.parametrize(("file", "name"), [("simulators.py", "simulators"), ("simulators/rig.py", "simulators.rig")])
def test_the_users_own_simulators_module_is_theirs(file, name):
    import simulators

    write(file, SOURCE.format(n=6))
    assert actions({"env.id": f"{name}:make"}) == 6
    assert sys.modules["simulators"] is simulators


def test_an_id_without_a_version_is_the_newest():
    assert actions({"env.id": "CartPole"}) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env.id": "CartPol-v1"}, "there is no environment 'CartPol-v1'. Did you mean 'CartPole-v1'?"),
        ({"env.id": "ALE/breakout-v5"}, "Did you mean 'ALE/Breakout-v5'?"),
        ({"env.id": lambda size=1: None, "env.kwargs.sise": 3}, "takes no 'sise'. Did you mean 'size'?"),
        ({"env.id": lambda ctx: None}, "argument: 'ctx'. Set its arguments in env.kwargs. Only `context`"),
        ({"env.id": "mine.py"}, "as in mine.py:MyEnv"),
        ({"env.id": "mien.py:make"}, "Did you mean 'mine.py'?"),
        ({"env.id": "mine.py:mkae"}, "has no 'mkae'. Did you mean 'make'?"),
        ({"env.id": "nowhere.at_all:make"}, "there is no module 'nowhere'"),
        ({"env.id": "broken.py:make"}, 'broken.py", line 1'),
        (
            {"env.id": "CartPole-v1", "env.wrappers": ["gymnasium.wrappers.TimeLimit"]},
            "mean gymnasium.wrappers:TimeLimit?",
        ),
        ({"env.id": "CartPole-v1", "env.wrappers": ["gymnasium.wrappers:TimeLimt"]}, "Did you mean 'TimeLimit'?"),
        ({"env.id": "CartPole-v1", "env.wrappers": [{"id": "mine.py:make", "kwarg": {}}]}, "'env.wrappers.0.kwargs'?"),
        ({"env.id": "CartPole-v1", "env.wrappers": [{"id": "mine.py:make", "kwargs": {"n": 1}}]}, "make takes no 'n'"),
        ({"env.id": "CartPole-v1", "env.atari.size": 42}, "env.atari.size is set, but"),
        ({"env.id": "ALE/Pong-v5", "env.kwargs.frameskip": 1}, "set env.atari.frame_skip instead"),
        ({"env.id": "ALE/Pong-v5", "env.kwargs.colour": 1}, "unknown key 'env.kwargs.colour'. The keys there are"),
        ({"env.id": "Pong-v4", "env.kwargs.max_num_frames_per_episode": -5}, "greater than or equal to 1"),
    ],
)
def test_what_cannot_be_found_is_named(settings, message):
    write("mine.py", SOURCE.format(n=2))
    write("broken.py", "import no_such_library")
    with pytest.raises(ConfigError) as error:
        actions(settings)
    assert message in str(error.value)
