"""Each page's code blocks are run in order, in one folder. Only the length and the size of a run are changed."""

import re
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest
from pages import PAGES, PROJECT, tokens
from ruamel.yaml import YAML
from toys import toy

import simmaster
from simmaster.cli.arguments import parse
from simmaster.cli.main import _dispatch
from simmaster.config.loading import load_config, parse_override
from simmaster.runtime.train import train
from simmaster.sweeps.grid import parse_grid
from simmaster.sweeps.sweep import _plan

SHORT = {"run.steps": 64, "env.count": 2, "simulators.processes": 0}
LACKED = r"minigrid|mjlab|mani_skill|isaac|shimmy|envpool|pool\.py|gymnasium_robotics"
USERS_FILES = {
    "my_game.py": "from games import Duel as MyGame",
    "my_env.py": """
from gymnasium.envs.classic_control import CartPoleEnv

class MyEnv(CartPoleEnv):
    def __init__(self, noise=1, render_mode=None):
        super().__init__(render_mode=render_mode)
""",
}
TAG = {"env.id": "mpe/simple_tag-v4", "policies": {"hunter": {"agents": "adv*"}, "prey": {"agents": "agent*"}}}
EARLIER_RUNS = {
    "multi-agent.md": {"runs/tag": TAG},
    "after-a-run.md": {"runs/my-run": "cartpole.yaml"},
    "weights.md": {"runs/pong": "atari.yaml", "runs/expert": "cartpole.yaml"},
    "sweeps.md": {"runs/hindsight": {"env.id": "simmaster/Reach-v0", "eval.episodes": 1}},
    "tutorial.md": {"runs/rates": {"env.id": toy("Guess")}},
    "policies.md": {"runs/my-run": "cartpole.yaml"},
}


def short_train(config, overrides=None, *arguments, **keywords):
    """A run that would wait for other machines, or that needs a package that we lack, is only validated."""
    settings = load_config(config, overrides)
    lacks_package = re.search(LACKED, str(settings.env.id))
    if settings.simulators.listen or settings.simulators.launcher != "local" or lacks_package:
        return None
    summary = train(config, (overrides or {}) | SHORT, *arguments, **keywords)
    assert summary["steps"] >= SHORT["run.steps"]
    return summary


def run_command(words):
    match words:
        case ["simmaster", "simulate" | "serve-trainer", *_]:  # They never end.
            parse(words[1:])
        case ["simmaster", "sweep", *arguments]:  # It is only planned.
            _, given = parse(["sweep", *(word.replace("examples/", f"{PROJECT}/examples/") for word in arguments)])
            overrides, grid = dict(map(parse_override, given.overrides)), parse_grid(given.grid)
            _plan(given.config, overrides, grid, given.seeds, given.search, given.pbt, False)
        case ["simmaster", *arguments]:
            _dispatch([str(path) for word in arguments for path in (Path().glob(word) if word[-1] == "*" else [word])])
        case ["make", *arguments]:
            subprocess.run(["make", "--dry-run", *arguments], cwd=PROJECT, check=True, capture_output=True)
        case ["sbatch", *_]:
            role, _, *arguments = words[words.index("slurm.sh") + 1 :]
            parse([role, *arguments, *["--connect", "out"] * (role == "simulate")])
        case _ if "torchrun" in words:
            parse(["train", *words[words.index("simmaster.run") + 1 :]])
        case ["pip", "install", *_, target]:
            for extra in re.findall(r"\[(.*)]", target):
                assert f"\n{extra} = [" in (PROJECT / "pyproject.toml").read_text()
        case _:
            assert not words, "this test does not know that command"


def run_config(text):
    """A fragment is given an environment that suits it. One that begins `# name.yaml` is that file too."""
    if named := re.match(r"# (\w+\.yaml)\n", text):
        Path(named[1]).write_text(text)
    config = YAML(typ="safe", pure=True).load(text)
    usual = "classic/tictactoe-v3" if "policies" in config else "my_env.py:MyEnv"
    config.setdefault("env", {})
    if "observation_space" not in config["env"]:
        config["env"].setdefault("id", usual)
    short_train(config)


def run_python(text):
    """One that begins `# name.py, for CONFIG` is that file, and is used in that config."""
    named = re.match(r"# (\w+\.py), for (.*)", text)
    Path(name := named[1] if named else "block.py").write_text(text)
    if re.search(f"^(from|import) ({LACKED})", text, re.MULTILINE):
        compile(text, name, "exec")
    else:
        runpy.run_path(name, run_name="__main__")
    if named:
        run_config(named[2].replace(" and ", "\n"))


def blocks(page):
    return [token for token in tokens(page) if token.type == "fence" and token.info not in ("", "text")]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_a_pages_code_runs(page, monkeypatch, serve):
    monkeypatch.setattr(simmaster, "train", short_train, raising=False)
    monkeypatch.syspath_prepend(Path.cwd())  # As for a script of the reader's.
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SIM_TOKEN", "made up")
    monkeypatch.setattr("signal.signal", lambda number, handler: None)
    for name, text in USERS_FILES.items():
        Path(name).write_text(text)
    for folder, config in EARLIER_RUNS.get(page.name, {}).items():
        short_train(config, {"run.dir": folder})
    for block in blocks(page):
        text = block.content
        if "train_external" in text:  # One round, and not on the usual port, which may be taken.
            text = text.replace("range(40)", "range(1)").replace(
                '{"run_uid"', f'{{"address": "{serve("--serial").address}", "run_uid"'
            )
        if block.info == "sh":
            for line in text.splitlines():
                run_command(shlex.split(line, comments=True))
        else:
            {"python": run_python, "yaml": run_config}[block.info](text)
