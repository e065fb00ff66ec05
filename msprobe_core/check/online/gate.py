"""Mutual TLS in front of the gRPC server. gRPC can do that itself, but tells no one whom it has refused or why."""

import selectors
import socket
import ssl
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_HANDSHAKE_SECONDS = 10
_BUFFER = 1 << 20
_REASONS = {
    "PEER_DID_NOT_RETURN_A_CERTIFICATE": "it has no certificate",
    "WRONG_VERSION_NUMBER": "it does not use TLS",
    "HTTP_REQUEST": "it does not use TLS",
    "TLSV1_ALERT_UNKNOWN_CA": "it does not trust the authority of server.crt",
    "SSLV3_ALERT_CERTIFICATE_EXPIRED": "it finds that server.crt has expired",
}


@contextmanager
def tls_gate(
    host: str, port: int, context: ssl.SSLContext, inner: Path, refuse: Callable[[str], None]
) -> Iterator[None]:
    """Join each client that has a valid certificate to the Unix socket `inner`, which only this user can reach."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET

    def accept() -> None:
        while listener.fileno() >= 0:
            with suppress(OSError):
                connection, address = listener.accept()
                threading.Thread(target=serve, args=(connection, address[0]), daemon=True).start()

    def serve(connection: socket.socket, client: str) -> None:
        connection.settimeout(_HANDSHAKE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            secure = context.wrap_socket(connection, server_side=True)
        except OSError as error:
            refuse(f"a client at {client}: {_explain(error)}")
            return
        with suppress(OSError), secure, socket.socket(socket.AF_UNIX) as local:
            secure.settimeout(None)
            local.connect(str(inner))
            _relay(secure, local)

    with socket.create_server((host, port), family=family) as listener:
        listener.settimeout(0.5)  # so that the thread sees it close
        threading.Thread(target=accept, name="msprobe-gate", daemon=True).start()
        yield


def _relay(secure: ssl.SSLSocket, local: socket.socket) -> None:
    """One thread serves both directions, since a TLS connection cannot be shared by two."""
    buffer = memoryview(bytearray(_BUFFER))
    with selectors.DefaultSelector() as selector:
        selector.register(secure, selectors.EVENT_READ)
        selector.register(local, selectors.EVENT_READ)
        while True:
            for key, _ in selector.select():
                source, target = (secure, local) if key.fileobj is secure else (local, secure)
                if (count := _read_what_is_there(source, buffer)) is None:
                    return
                target.sendall(buffer[:count])


def _read_what_is_there(source: socket.socket, buffer: memoryview) -> int | None:
    """None at the end. TLS gives 16 KB at a time, and passing on so little would cost most of the speed."""
    count = 0
    source.setblocking(False)
    with suppress(ssl.SSLWantReadError, BlockingIOError):
        while count <= len(buffer) - (1 << 14):  # a whole record always fits, so none stays behind half read
            if not (received := source.recv_into(buffer[count:])):
                return count or None
            count += received
    source.setblocking(True)
    return count


def _explain(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        if "expired" in error.verify_message or "not yet valid" in error.verify_message:
            return f"its {error.verify_message}"
        return f"its certificate is not from the authority in ca.crt ({error.verify_message})"
    return _REASONS.get(getattr(error, "reason", ""), f"its TLS handshake failed ({error})")
