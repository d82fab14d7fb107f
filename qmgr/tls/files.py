"""The names of the TLS files, and functions that read and durably replace them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Final

from qmgr.errors import ConfigError
from qmgr.platform import fsutil

CA_CERTIFICATE: Final = "ca.crt"
CERTIFICATE: Final = "node.crt"
KEY: Final = "node.key"
REVOCATIONS: Final = "crl.pem"
#: A copy of the renewed key and certificate in the node's store.
RENEWAL: Final = "renewed.pem"
#: The issuer's key and certificate, which only the managing node has.
ISSUER: Final = "issuer.pem"
# These exist only in the CA's directory.
CA_KEY: Final = "ca.key"
ISSUED: Final = "issued.pem"
ISSUERS: Final = "issuers.pem"


def read_file(path: Path) -> bytes:
    """Return the content of `path`, or b"" if it does not exist. Raises `ConfigError` if it is unreadable."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check its owner and mode.") from error


@contextmanager
def lock_directory(directory: Path, *, inherit_owner: bool = True) -> Iterator[None]:
    """Hold an exclusive lock on `directory`, creating it if necessary. Raises `ConfigError` for an I/O error.

    A new directory gets its parent's owner if `inherit_owner`.
    """
    try:
        fsutil.ensure_directory(directory if inherit_owner else directory.parent, mode=0o777, parent_mode=0o777)
        if not directory.is_dir():
            directory.mkdir(exist_ok=True)
            fsutil.sync_directory(directory.parent)
        with fsutil.hold_directory_lock(directory):
            yield
    except OSError as error:
        raise ConfigError(
            f"Cannot write to {directory}: {error.strerror}. Check its owner and mode, and the free space."
        ) from error


def replace_files(directory: Path, contents: Mapping[str, bytes]) -> None:
    """Durably replace the files of `directory` that `contents` names. The directory must be locked."""
    fsutil.replace_files(directory, contents, _get_file_mode)


def _get_file_mode(name: str) -> int:
    return 0o600 if name in (KEY, CA_KEY, RENEWAL, ISSUER) else 0o644
