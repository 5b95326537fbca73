"""A simulator that needs only pyzmq and msgpack. Start `simmaster train --config outside.yaml`, then:

python plain_simulator.py [PORT] [NAME]
"""

import os
import random
import sys

import msgpack
import zmq

port = int(sys.argv[1]) if len(sys.argv) > 1 else 5555
ident = (sys.argv[2] if len(sys.argv) > 2 else f"python-{os.getpid()}").encode()

context = zmq.Context()
context.linger = 0
push, dealer = context.socket(zmq.PUSH), context.socket(zmq.DEALER)
dealer.identity = ident
push.connect(f"tcp://127.0.0.1:{port}")
dealer.connect(f"tcp://127.0.0.1:{port + 1}")

reward = None  # Nil on the very first state.
while True:
    position, goal = 0.0, random.uniform(-1, 1)
    for _ in range(30):
        push.send(msgpack.packb([ident, "request", [position, goal], reward, False]))
        if not dealer.poll(60_000):
            sys.exit("no answer for a minute: the run must be over")
        action = msgpack.unpackb(dealer.recv())
        if isinstance(action, dict):
            sys.exit(f"the master says: {action['error']}")
        position = min(1.0, max(-1.0, position + 0.1 * (action - 1)))
        reward = -abs(position - goal)
    # The last state gets no answer. This ending is a time limit, so it is marked as truncated.
    push.send(msgpack.packb([ident, "request", [position, goal], reward, True, {"truncated": True}]))
    reward = 0.0
