"""Mix bad messages into a live run whose memory is capped, and show what they cost it.

python benchmarks/bad_messages.py [--messages 200000] [--headroom-mb 512]

It exits with status 1 if the run dies, stalls, or does not count every message as dropped. It needs Linux.
"""

import argparse
import pickle
import random
import resource
import struct
import sys
import tempfile
from collections.abc import Iterator

import lz4.frame
import msgpack
import numpy as np
import zmq
from live_run import LiveRun

from simmaster import dumps

STALL_SECONDS = 10


def bad_messages(rng: random.Random) -> Iterator[bytes]:
    """Each is sure to be wrong for CartPole, so all must be dropped."""

    def request(state=(0.0,) * 4, reward=0.0, is_over=False, *more) -> bytes:
        return dumps([b"bad-%d" % rng.randrange(10**6), "request", state, reward, is_over, *more])

    def array(dtype: str, shape: list, data: bytes) -> dict:
        return {b"nd": True, b"type": dtype, b"kind": b"O" if dtype == "|O" else b"", b"shape": shape, b"data": data}

    def cut(message: bytes) -> bytes:
        return message[: rng.randrange(len(message))]

    def states() -> bytes:
        fields = {"simulator": b"local-0", "run": "guess", "incarnation": 0, "group": 0, "sequence": rng.randrange(999)}
        arrays = {"observation": {}, "reward": np.zeros(1), "flags": np.zeros(1)}
        return dumps({"kind": rng.choice(["states", "hello", "x"]), "version": rng.randrange(3), **fields, **arrays})

    common = [
        lambda: b"\xc1" + rng.randbytes(rng.randrange(2000)),
        lambda: cut(request()),
        lambda: cut(request(np.zeros(5000))),
        lambda: dumps([b"arity"] * rng.choice([0, 1, 2, 3, 7, 50])),
        lambda: request(np.zeros(rng.choice([0, 3, 5, 1000]), np.float32)),
        lambda: request(rng.choice(["text", None, {"a": 1}, [[0], []], [0, 0, 0, float("nan")]])),
        lambda: request(reward=rng.choice(["1", [], float("inf"), 1e300])),
        lambda: request(is_over=rng.choice([None, 2, "yes", True])),
        lambda: request([0] * 4, 0, False, {"action_mask": rng.choice([[], [0, 0], [1] * 3, "a"])}),
        lambda: request(array("|O", [1], pickle.dumps(0))),
        lambda: request(array(rng.choice(["<U4", "<c8", "V16", "x"]), [4], bytes(16))),
        lambda: request(array("<f4", [2 ** rng.randrange(20, 60)], bytes(16))),
        lambda: lz4.frame.LZ4FrameCompressor().begin(source_size=2 ** rng.randrange(20, 50)),
        lambda: (b"\xdd" + struct.pack(">I", 2 ** rng.randrange(5, 32))) * rng.randrange(1, 500),
        lambda: b"\x91" * rng.randrange(40, 5000) + b"\x00",
        lambda: dumps([b"local-0", "request", [0.0] * 4, None, False]),
        lambda: dumps([b"stranger", "feed", 0, 1.0, 0.0, 0.0]),
        states,
    ]
    bombs = [
        lz4.frame.compress(msgpack.packb(bytes(300 << 20)), store_size=False),
        lz4.frame.compress(b"\xdd" + struct.pack(">I", 50_000_000) + b"\x90" * 50_000_000),
    ]
    while True:
        yield rng.choice(bombs) if rng.random() < 1e-4 else rng.choice(common)()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--messages", type=int, default=200_000)
    parser.add_argument("--headroom-mb", type=int, default=512, help="address space allowed beyond the warmed-up run's")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        zmq.Context() as context,
        context.socket(zmq.PUSH) as push,
        LiveRun(folder) as run,
    ):
        calm = run.wait_for(lambda reports: len(reports) >= 3)
        before = run.process.memory_info()
        run.process.rlimit(resource.RLIMIT_AS, (before.vms + (options.headroom_mb << 20),) * 2)
        push.linger, push.sndtimeo = 0, STALL_SECONDS * 1000
        push.connect(run.address)
        for _, message in zip(range(options.messages), bad_messages(random.Random(0)), strict=False):
            push.send(message)
        reports = run.wait_for(lambda reports: reports[-1]["dropped_messages"] >= options.messages)
        after = run.process.memory_info()
    storm = reports[len(calm) - 1 :]
    gap = max(np.diff([report["seconds"] for report in storm]))
    seconds, steps = (storm[-1][key] - storm[0][key] for key in ("seconds", "steps"))
    print(f"{storm[-1]['dropped_messages']:,} of {options.messages:,} bad messages dropped in {seconds:.0f} s")
    print(f"steps a second: {calm[-1]['steps_per_second']:,.0f} before, {steps / seconds:,.0f} meanwhile")
    print(f"longest time between two reports: {gap:.1f} s")
    print(f"resident memory: {before.rss >> 20} MiB before, {after.rss >> 20} MiB after")
    if gap > STALL_SECONDS or storm[-1]["dropped_messages"] != options.messages:
        sys.exit(1)


if __name__ == "__main__":
    main()
