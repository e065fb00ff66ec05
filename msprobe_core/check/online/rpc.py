"""The transport over gRPC. A message is a stream of chunks, and is acknowledged once it lies in the inbox."""

import ctypes
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import grpc

from msprobe_core.check.calls.serialisation import Packed
from msprobe_core.check.online.messages import FILE_NAME, Backlog, Refused, Unreachable
from msprobe_core.check.online.settings import Link
from msprobe_core.errors import MsprobeError
from msprobe_core.io.atomic import replacing

SERVICE, METHOD = "msprobe.OnlineCheck2", "Deliver"  # the digit is the protocol's version
_COMMON_OPTIONS = [
    # Pings find a peer that has vanished without closing its connection.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
    # Large frames and a fixed window: fewer wake-ups than the defaults, and a bound on what is in flight.
    ("grpc.http2.max_frame_size", 4 << 20),
    ("grpc.http2.lookahead_bytes", 8 << 20),
    ("grpc.http2.write_buffer_size", 4 << 20),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.max_receive_message_length", 16 << 20),
]
_CLIENT_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),  # they would hold a copy of each message
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2000),
]


class RpcTransport:
    def __init__(self, link: Link, rank: int) -> None:
        self.peer = link.address
        self._rank, self._certificates = rank, link.certificates("client")
        options = _COMMON_OPTIONS + _CLIENT_OPTIONS
        if self._certificates is None:
            self._channel = grpc.insecure_channel(link.address, options)
        else:
            authority, certificate, key = (path.read_bytes() for path in self._certificates)
            credentials = grpc.ssl_channel_credentials(authority, key, certificate)
            self._channel = grpc.secure_channel(link.address, credentials, options)
        self._deliver = self._channel.stream_unary(f"/{SERVICE}/{METHOD}")

    def deliver(self, name: str, packed: Packed) -> bool:
        """Waits while the checker has no room."""
        label = (("rank", str(self._rank)), ("name", name), ("size", str(packed.size)))
        try:
            self._deliver(packed.chunks(), metadata=label)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise Refused(error.details()) from None
            time.sleep(0.1)
            raise Unreachable(self._explain(error.details())) from None
        return True

    def close(self) -> None:
        self._channel.close()

    def _explain(self, details: str) -> str:
        """A gRPC server that rejects a client closes the connection, and sends no reason."""
        if not re.search("failed to connect.*(closed|reset|broken pipe)", details, re.IGNORECASE):
            return details
        if self._certificates is None:
            return "it closes the connection. If it uses TLS, set `tls_path` here too"
        if fault := self._certificates.fault():
            return f"it refuses {self._certificates.certificate}: {fault}"
        return "it closes the connection. Check that its ca.crt is the authority of client.crt"


class _Receiver:
    def __init__(
        self, inboxes: Mapping[int, Path], queue_bytes: int, largest: int, refuse: Callable[[str], None]
    ) -> None:
        self._ranks = {str(rank): (folder, Backlog(queue_bytes), threading.Lock()) for rank, folder in inboxes.items()}
        self._largest, self._refuse = largest, refuse

    def deliver(self, chunks: Iterator[bytes], context: Any) -> bytes:
        label = dict(context.invocation_metadata())
        rank, name, size = (str(label.get(key)) for key in ("rank", "name", "size"))
        try:
            if rank not in self._ranks:
                raise Refused("that rank is not in `rank_list`")
            if not (FILE_NAME.fullmatch(name) and size.isdecimal() and len(size) < 20):
                raise Refused("its label is damaged")
            if int(size) > self._largest:
                raise Refused(f"it is oversized: {int(size) / 2**20:.1f} MB is more than `max_call_mb`")
            folder, backlog, lock = self._ranks[rank]
            with lock:  # a message that is sent again must not overtake its first copy
                while backlog.is_full() and context.is_active():
                    time.sleep(0.005)
                _receive(chunks, folder / name, int(size))
                backlog.add(folder / name, int(size))
        except Refused as reason:
            if context.is_active():
                self._refuse(f"a message from rank {rank[:20]}: {reason}")
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(reason))
        except OSError as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, f"it cannot store a message: {error}")
        return b""


def _receive(chunks: Iterator[bytes], path: Path, size: int) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        for chunk in chunks:
            size -= len(chunk)
            if size < 0:
                break
            file.write(chunk)
        if size:
            raise Refused("it is damaged: its length is not the one announced")


def _keep_freed_memory() -> None:
    """glibc would hand each chunk's memory back to the system, and faulting it in again slows receiving."""
    with suppress(AttributeError, OSError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        for trim_or_mmap_threshold in (-1, -3):
            mallopt(trim_or_mmap_threshold, 32 << 20)


@contextmanager
def listening(link: Link, inboxes: Mapping[int, Path], largest: int, refuse: Callable[[str], None]) -> Iterator[None]:
    """Take messages of at most `largest` bytes into the inbox of each rank. `refuse` hears of all others."""
    _keep_freed_memory()
    receiver = _Receiver(inboxes, link.queue_bytes, largest, refuse)
    handler = grpc.method_handlers_generic_handler(
        SERVICE, {METHOD: grpc.stream_unary_rpc_method_handler(receiver.deliver)}
    )
    with ExitStack() as cleanup:
        threads = cleanup.enter_context(ThreadPoolExecutor(2 * len(inboxes) + 2))
        server = grpc.server(threads, [handler], options=[*_COMMON_OPTIONS, ("grpc.so_reuseport", 0)])
        try:
            if (certificates := link.certificates("server")) is None:
                server.add_insecure_port(link.address)
            else:
                authority, certificate, key = (path.read_bytes() for path in certificates)
                server.add_secure_port(link.address, grpc.ssl_server_credentials([(key, certificate)], authority, True))
        except (OSError, RuntimeError):
            raise MsprobeError(
                f"Cannot listen on {link.address}. Check that `host` is this machine's and that the `port` is free."
            ) from None
        server.start()
        cleanup.callback(lambda: server.stop(grace=1).wait())  # the last acknowledgement is still on its way
        yield
