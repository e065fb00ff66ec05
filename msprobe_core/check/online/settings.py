"""The keys that both ends of an online check have."""

import ipaddress
import ssl
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

Role = Literal["client", "server"]
CHECKER_STATE = ".online"
"""The folder under the checker's output in which it keeps what it has not yet judged."""


class Certificates(NamedTuple):
    authority: Path
    certificate: Path
    key: Path

    def context(self, protocol: int) -> ssl.SSLContext:
        """Raises OSError if the files are not usable."""
        context = ssl.SSLContext(protocol)
        context.load_verify_locations(self.authority)
        context.load_cert_chain(self.certificate, self.key, password="")  # never ask at a terminal
        return context

    def fault(self) -> str:
        """Why a server with this authority rejects this certificate, by a handshake in memory. Empty if it does not."""
        client, server = self.context(ssl.PROTOCOL_TLS_CLIENT), self.context(ssl.PROTOCOL_TLS_SERVER)
        client.check_hostname, client.verify_mode, server.verify_mode = False, ssl.CERT_NONE, ssl.CERT_REQUIRED
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        try:
            for end in [client.wrap_bio(down, up), server.wrap_bio(up, down, server_side=True)] * 2:
                with suppress(ssl.SSLWantReadError):
                    end.do_handshake()
        except ssl.SSLCertVerificationError as error:
            return f"it fails against ca.crt ({error.verify_message})"
        return ""


class Link(msgspec.Struct, kw_only=True):
    host: str = ""
    port: int = -1
    tls_path: str = ""
    nfs_path: str = ""
    allow_plaintext: bool = False
    queue_mb: float = 256

    @property
    def hostname(self) -> str:
        return self.host.strip() or "127.0.0.1"

    @property
    def address(self) -> str:
        return f"[{self.hostname}]:{self.port}" if ":" in self.hostname else f"{self.hostname}:{self.port}"

    @property
    def queue_bytes(self) -> int:
        return int(self.queue_mb * 2**20)

    @property
    def folder(self) -> Path:
        return Path(self.nfs_path).expanduser().absolute()

    def certificates(self, role: Role) -> Certificates | None:
        folder = Path(self.tls_path).expanduser()
        return (
            Certificates(folder / "ca.crt", folder / f"{role}.crt", folder / f"{role}.key") if self.tls_path else None
        )

    def validate_link(self, role: Role) -> None:
        """Raise ValueError for what would keep the two ends from ever meeting."""
        if not 0 < self.queue_mb < 2**40:
            raise ValueError("queue_mb must be a positive number")
        if self.nfs_path:
            if not self.folder.is_dir():
                raise ValueError(
                    f"nfs_path is {self.nfs_path}, which is no folder. Create or mount it on both machines"
                )
            return
        if not 0 < self.port < 65536:
            raise ValueError("an online check needs a `port` from 1 to 65535, or a shared folder in `nfs_path`")
        if find_spec("grpc") is None:
            raise ValueError(
                "`host` and `port` need gRPC: run `pip install grpcio`, or use a shared folder in `nfs_path`"
            )
        if (certificates := self.certificates(role)) is not None:
            _validate_certificates(certificates)
        elif not (self.allow_plaintext or _is_loopback(self.hostname)):
            raise ValueError(
                f"without `tls_path`, anyone on the way to {self.hostname} could read the tensors."
                ' Give certificates (docs/online-check.md), or set "allow_plaintext": true'
            )


def _validate_certificates(certificates: Certificates) -> None:
    if missing := [path.name for path in certificates if not path.is_file()]:
        raise ValueError(f"tls_path ({certificates.key.parent}) lacks {', '.join(missing)}. See docs/online-check.md")
    try:
        certificates.context(ssl.PROTOCOL_TLS_SERVER)
    except OSError as error:
        raise ValueError(
            f"the files in tls_path ({certificates.key.parent}) cannot be used ({error}). They must be PEM, and"
            f" {certificates.key.name} the key of {certificates.certificate.name}, with no password"
        ) from None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
