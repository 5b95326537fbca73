"""`simmaster simulate`, behind a relay that holds everything for `delay` seconds in each direction."""

import asyncio
import sys
from contextlib import suppress

from progress import read_job

from simmaster.config.addresses import Address
from simmaster.launch.ranks import Rank
from simmaster.runtime.listening import pipes_at


async def carry(reader, writer, delay):
    loop = asyncio.get_running_loop()
    with suppress(OSError):
        while data := await reader.read(1 << 20):
            loop.call_later(delay, writer.write, data)
    loop.call_later(delay, writer.close)


async def relay(near, far, delay):
    async def connect(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", far)
        await asyncio.gather(carry(reader, far_writer, delay), carry(far_reader, writer, delay))

    return await asyncio.start_server(connect, "127.0.0.1", near)


async def simulate(job):
    address, relays = job.address, []
    if job.delay:
        address = pipes_at("tcp://127.0.0.1:0", Rank()).c2s
        near, far = Address.parse(address).port, Address.parse(job.address).port
        relays = [await relay(near + offset, far + offset, job.delay) for offset in (0, 1)]
    command = [sys.executable, "-m", "simmaster", "simulate", "--connect", address, *map(str, job.flags)]
    status = await (await asyncio.create_subprocess_exec(*command)).wait()
    for server in relays:
        server.close()
    return status


if __name__ == "__main__":
    sys.exit(asyncio.run(simulate(read_job())))
