"""The speed and memory of the online check's transport over loopback, against a plain socket.

Both move the same tensors from this process into files of another, which removes each at once. Nothing is judged.
Usage: python benchmarks/online_transport.py [TLS_PATH]
"""

import multiprocessing
import resource
import socket
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from msprobe_core.check.calls.serialisation import Packed
from msprobe_core.check.online.messages import waiting_files
from msprobe_core.check.online.outbox import Outbox
from msprobe_core.check.online.rpc import RpcTransport, listening
from msprobe_core.check.online.settings import Link

MB = 1 << 20
LOADS = [(16 * MB, 32, 5), (1024 * MB, 1, 1)]
"""The bytes of a tensor, how many are sent, and in how many rounds."""
QUEUE_MB = 64


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def receive_plainly(link, folder, size, count, pipe):
    buffer = memoryview(bytearray(MB))
    with socket.create_server((link.hostname, link.port)) as listener:
        pipe.send("ready")
        connection, _ = listener.accept()
        for _ in range(count):
            with (folder / "tensor").open("wb") as file:
                while left := size - file.tell():
                    file.write(buffer[: connection.recv_into(buffer, min(left, MB), socket.MSG_WAITALL)])
            (folder / "tensor").unlink()
        connection.send(b"!")


def send_plainly(link, size, count):
    tensor = np.ones(size, np.uint8)
    with socket.create_connection((link.hostname, link.port)) as connection:
        for _ in range(count):
            connection.sendall(tensor.copy())  # a job's tensor changes, so either sender takes a copy
        connection.recv(1)


def receive(link, folder, size, count, pipe):
    with listening(link, {0: folder}, 2 * size, print):
        pipe.send("ready")
        while count:
            time.sleep(0.01)
            for path in waiting_files(folder):
                path.unlink()
                count -= 1


def send(link, size, count):
    tensor = np.ones(size, np.uint8)
    outbox = Outbox(RpcTransport(link, 0), "20300101000000", link.queue_bytes, 60)
    for _ in range(count):
        outbox.put(Packed(None, {"x": tensor.copy()}))
    outbox.close()


def measured(function, results, *args):
    before, start = peak_mb(), time.perf_counter()
    function(*args)
    results.send((time.perf_counter() - start, peak_mb() - before))


def move(sender, receiver, tls_path, size, count):
    """MB/s, and how far each side's memory grew, the job's own tensor left out."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        link = Link(port=probe.getsockname()[1], tls_path=tls_path, queue_mb=QUEUE_MB)
    context = multiprocessing.get_context("spawn")
    (from_receiver, to_us), (from_sender, to_us_too) = context.Pipe(), context.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        receiving = context.Process(target=measured, args=(receiver, to_us, link, Path(folder), size, count, to_us))
        receiving.start()
        from_receiver.recv()
        context.Process(target=measured, args=(sender, to_us_too, link, size, count)).start()
        (seconds, sender_mb), (_, receiver_mb) = from_sender.recv(), from_receiver.recv()
        receiving.join()
    return size * count / MB / seconds, sender_mb - size / MB, receiver_mb


if __name__ == "__main__":
    ways = {"socket": (send_plainly, receive_plainly, ""), "gRPC": (send, receive, "")}
    if len(sys.argv) > 1:
        ways["gRPC with TLS"] = (send, receive, sys.argv[1])
    for size, count, repeats in LOADS:
        rounds = [{name: move(*way, size, count) for name, way in ways.items()} for _ in range(repeats)]
        best = {name: max(results[name] for results in rounds) for name in ways}
        print(f"{count} tensors of {size // MB} MB, a queue of {QUEUE_MB} MB, the best of {repeats}")
        for name, (speed, sender_mb, receiver_mb) in best.items():
            memory = f"sender +{sender_mb:.0f} MB, receiver +{receiver_mb:.0f} MB"
            print(f"  {name:<14}{speed:6.0f} MB/s, {speed / best['socket'][0]:.2f} of the socket; {memory}")
