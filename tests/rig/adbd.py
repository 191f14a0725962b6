"""A stand-in device: a daemon on loopback that speaks adb's wire protocol (shell and sync) over a folder.

Run as `python adbd.py ROOT PORT`; it prints the port that it got. Files in ROOT inject faults:
`unauthorized`, `old-protocol`, `disk-full`, and `die-on`, which holds "push", "run" or "pull".
"""

import asyncio
import contextlib
import os
import signal
import struct
import sys
from pathlib import Path

ROOT = Path(sys.argv[1])
CHUNK = 64 * 1024
children = set()


def on_host(text):
    """The device's storage lives under ROOT."""
    return text.replace("/data/local/tmp", f"{ROOT}/data/local/tmp")


def die(*_):
    for pid in children:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    os._exit(0)


def maybe_die(moment):
    trigger = ROOT / "die-on"
    if trigger.exists() and trigger.read_text() == moment:
        trigger.unlink()
        die()


class Stream:
    def __init__(self, send, ours, theirs):
        self.send = lambda command, data=b"": send(command, ours, theirs, data)
        self.incoming = asyncio.StreamReader(limit=2**30)
        self.acknowledged = asyncio.Event()
        self.writing = asyncio.Lock()

    async def write(self, data):
        async with self.writing:
            for start in range(0, len(data), 4 * CHUNK):
                self.acknowledged.clear()
                self.send(b"WRTE", data[start : start + 4 * CHUNK])
                await self.acknowledged.wait()

    async def header(self):
        return struct.unpack("<4sI", await self.incoming.readexactly(8))

    async def fail(self, reason):
        await self.write(struct.pack("<4sI", b"FAIL", len(reason)) + reason.encode())


async def shell(stream, command, framed):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *("sh", "-c", on_host(command)),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=pipe,
        stderr=pipe,
        cwd=ROOT,
        start_new_session=True,
    )
    children.add(process.pid)

    async def forward(source, channel):
        while data := await source.read(CHUNK):
            if b"Start inference" in data:
                maybe_die("run")
            await stream.write(
                struct.pack("<BI", channel, len(data)) + data if framed else data.replace(b"\n", b"\r\n")
            )

    await asyncio.gather(forward(process.stdout, 1), forward(process.stderr, 2))
    status = await process.wait()
    children.discard(process.pid)
    if framed:
        await stream.write(struct.pack("<BIB", 3, 1, status if status >= 0 else 128 - status))


def described(path):
    status = path.stat() if path.exists() else None
    return (status.st_mode, status.st_size, int(status.st_mtime)) if status else (0, 0, 0)


async def receive_file(stream, path, mode):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(ROOT / "pushed", "a") as log:
        print(path.name, file=log)
    with path.open("wb", buffering=0) as file:
        while (header := await stream.header())[0] == b"DATA":
            file.write(await stream.incoming.readexactly(header[1]))
            maybe_die("push")
    path.chmod(mode & 0o777)
    if (ROOT / "disk-full").exists():
        path.unlink()
        return await stream.fail("write failed: No space left on device")
    await stream.write(struct.pack("<4sI", b"OKAY", 0))


async def send_file(stream, path):
    if not path.is_file():
        return await stream.fail("open failed: No such file or directory")
    with path.open("rb") as file:
        while data := file.read(CHUNK):
            await stream.write(struct.pack("<4sI", b"DATA", len(data)) + data)
            maybe_die("pull")
    await stream.write(struct.pack("<4sI", b"DONE", 0))


async def sync(stream):
    while (header := await stream.header())[0] != b"QUIT":
        request, argument = header[0], on_host((await stream.incoming.readexactly(header[1])).decode())
        if not argument.startswith(str(ROOT)):
            return await stream.fail("Read-only file system")
        if request == b"STAT":
            await stream.write(struct.pack("<4sIII", b"STAT", *described(Path(argument))))
        elif request == b"LIST":
            for path in Path(argument).glob("*"):
                await stream.write(
                    struct.pack("<4sIIII", b"DENT", *described(path), len(path.name)) + path.name.encode()
                )
            await stream.write(struct.pack("<4s16x", b"DONE"))
        elif request == b"SEND":
            path, _, mode = argument.rpartition(",")
            await receive_file(stream, Path(path), int(mode))
        else:
            await send_file(stream, Path(argument))


async def serve(stream, service):
    kind, _, command = service.partition(":")
    with contextlib.suppress(asyncio.IncompleteReadError):
        await (sync(stream) if kind == "sync" else shell(stream, command, framed=",v2" in kind))
    stream.send(b"CLSE")


async def connection(reader, writer):
    def send(command, first, second, data=b""):
        (code,) = struct.unpack("<I", command)
        writer.write(struct.pack("<6I", code, first, second, len(data), 0, code ^ 0xFFFFFFFF) + data)

    streams, tasks, opened = {}, set(), 0
    with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            command, theirs, ours, length = struct.unpack("<4s3I8x", await reader.readexactly(24))
            data = await reader.readexactly(length)
            if (ROOT / "unauthorized").exists():
                if command == b"CNXN" or theirs == 2:  # refuse each signature; then the server offers its key and waits
                    send(b"AUTH", 1, 0, os.urandom(20))
            elif command == b"CNXN":
                features = b"" if (ROOT / "old-protocol").exists() else b"shell_v2"
                send(b"CNXN", 0x01000001, 4 * CHUNK, b"device::ro.product.model=rig;features=" + features)
            elif command == b"OPEN":
                opened += 1
                streams[opened] = stream = Stream(send, opened, theirs)
                stream.send(b"OKAY")
                tasks.add(task := asyncio.create_task(serve(stream, data.rstrip(b"\0").decode())))
                task.add_done_callback(tasks.discard)
            elif ours in streams and command == b"WRTE":
                streams[ours].incoming.feed_data(data)
                streams[ours].send(b"OKAY")
            elif ours in streams and command == b"OKAY":
                streams[ours].acknowledged.set()
            elif ours in streams and command == b"CLSE":
                streams.pop(ours).incoming.feed_eof()


async def main():
    signal.signal(signal.SIGTERM, die)
    server = await asyncio.start_server(connection, "127.0.0.1", int(sys.argv[2]))
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


asyncio.run(main())
