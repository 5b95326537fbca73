"""Commands in the background, and network namespaces to stand for machines. None has a way out."""

import os
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from support import free_port, wait_for

RANK_ENV = os.environ | {
    "PYTHONPATH": f"{Path(__file__).parent}:{Path(__file__).parents[2]}",
    "GLOO_SOCKET_IFNAME": "lo",
}


@contextmanager
def started(*arguments, host=None, module="simmaster", **options):
    """Run a command in the background until the block ends. The process's `said()` is all that it has printed."""
    log = Path(f"{secrets.token_hex(4)}.log").absolute()
    line = [*(["ip", "netns", "exec", host] if host else []), sys.executable, "-m", module, *map(str, arguments)]
    with log.open("w") as file, psutil.Popen(line, stdout=file, stderr=file, **options) as process:
        process.said = log.read_text
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
            print(process.said())


@contextmanager
def two_ranks(module, *arguments):
    """Start two ranks without `torchrun`, which would end one when the other fails."""
    env = RANK_ENV | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with ExitStack() as ranks:
        yield [ranks.enter_context(started(*arguments, module=module, env=env | {"RANK": rank})) for rank in "01"]


def says(process, text, times=1):
    wait_for(lambda: process.said().count(text) >= times or process.poll() is not None)
    assert process.said().count(text) >= times


def ip(words):
    subprocess.run(["ip", *words.split()], check=True, capture_output=True)


@contextmanager
def namespaces(count):
    """Make network namespaces, each linked to the first: number n is 10.77.n.2, and sees the first as 10.77.n.1."""
    names = [f"simmaster-{secrets.token_hex(3)}" for _ in range(count)]
    with ExitStack() as undo:
        for number, name in enumerate(names):
            if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode:
                pytest.skip("network namespaces need iproute2 and root")
            undo.callback(ip, f"netns del {name}")
            ip(f"-n {name} link set lo up")
            if number:
                ip(f"-n {names[0]} link add cable{number} type veth peer name cable netns {name}")
                for end, (where, cable) in enumerate([(names[0], f"cable{number}"), (name, "cable")], 1):
                    ip(f"-n {where} addr add 10.77.{number}.{end}/24 dev {cable}")
                    ip(f"-n {where} link set {cable} up")
        yield names
