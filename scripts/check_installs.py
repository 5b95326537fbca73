"""Install the wheel as users would, each time in a new environment, and use it.

With no argument: alone, with each extra alone, and then with every dependency at its lower bound, under the tests.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from itertools import chain
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
METADATA = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
SHORT = "run.steps=2000 run.dir=out"
CARTPOLE = f"train --config cartpole.yaml {SHORT}"
USES = {
    "alone": [
        "train --config atari.yaml run.steps=2000 run.dir=pong",
        "eval pong --episodes 1 --video out.gif",
        CARTPOLE,
        "compare out --out out.png",
    ],
    "box2d": [f"train --config dqn-lunarlander.yaml {SHORT}"],
    "minari": [
        CARTPOLE,
        "eval out --record demos",
        "train env.id=CartPole-v1 demonstrations.dataset=demos demonstrations.clone_epochs=1 run.steps=0",
    ],
    "mujoco": [f"train --config mujoco.yaml {SHORT}"],
    "multi-agent": [f"train --config cooperative.yaml {SHORT}", "train --config tictactoe.yaml run.steps=2000"],
    "onnx": [CARTPOLE, "export out --onnx out.onnx"],
    "optuna": [
        f"sweep --config cartpole.yaml --dir out --search {PROJECT}/examples/ranges.yaml --seeds 1 run.steps=500"
    ],
    "ray": [f"{CARTPOLE} simulators.launcher=ray"],
    "video": [CARTPOLE, "eval out --episodes 1 --video out.mp4"],
}
# Ray may call outside addresses, so it gets a network that has only loopback.
SEALED = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run(*command, **options) -> None:
    print("+", *command, flush=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(command, check=True, env=environment, **options)


def install(folder: Path, requirement: str, constraints: Path) -> Path:
    """Gives the new environment's programs."""
    run(sys.executable, "-m", "venv", folder / "venv")
    programs = folder / "venv" / "bin"
    run(programs / "pip", "install", "--quiet", "--no-compile", "--constraint", constraints, requirement)
    return programs


def use_extra(name: str, wheel: Path, folder: Path) -> None:
    programs = install(folder, str(wheel) + f"[{name}]" * (name != "alone"), PROJECT / "constraints.txt")
    for arguments in USES[name]:
        run(*SEALED * (name == "ray"), programs / "simmaster", *arguments.split(), cwd=folder)


def try_lower_bounds(wheel: Path, folder: Path) -> None:
    requirements = chain(METADATA["dependencies"], *METADATA["optional-dependencies"].values())
    bounds = [re.sub(r"(\[.*])?>=", "==", each) for each in requirements if ">=" in each]
    (folder / "lowest.txt").write_text("\n".join(bounds))
    programs = install(folder, f"{wheel}[dev]", folder / "lowest.txt")
    run(programs / "pip", "install", "--quiet", "--no-deps", "--editable", PROJECT)  # Some tests read the checkout.
    run(programs / "pytest", "--quiet", "--numprocesses", "2", "--dist", "worksteal", cwd=PROJECT)


def main() -> None:
    checks = ["alone", *sorted(METADATA["optional-dependencies"].keys() - {"dev"}), "lowest"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=checks, default=checks)
    names = parser.parse_args().only
    with tempfile.TemporaryDirectory() as built:
        run(sys.executable, "-m", "build", "--outdir", built, PROJECT, stdout=subprocess.DEVNULL)
        [wheel] = Path(built).glob("*.whl")
        for name in names:
            with tempfile.TemporaryDirectory() as folder:
                if name == "lowest":
                    try_lower_bounds(wheel, Path(folder))
                else:
                    use_extra(name, wheel, Path(folder))
    print("Passed:", *names)


if __name__ == "__main__":
    main()
