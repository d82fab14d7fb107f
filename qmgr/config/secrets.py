"""Secrets, which the network file names by a file or an environment variable, since every node gets that file."""

import os
from pathlib import Path

from qmgr.config import readers
from qmgr.config.model import Secret
from qmgr.errors import BadRequest, ConfigError


def is_secret_table(value: object) -> bool:
    """Return whether `value` has the form { file = ... } or { env = ... }."""
    return isinstance(value, dict) and list(value) in (["file"], ["env"])


def read_secret(value: object) -> Secret:
    """Read { file = "..." } or { env = "..." }. The error does not repeat `value`, which may be the secret itself."""
    if not is_secret_table(value):
        raise BadRequest('This file is sent to every node, so specify this as { file = "..." } or { env = "..." }.')
    return Secret(**{source: readers.read_text(text) for source, text in readers.read_any_table(value).items()})


def resolve_secret(name: str, secret: Secret, base_directory: Path = Path()) -> str:
    """Return the value of the setting `name`. A relative file is in `base_directory`. Raises `ConfigError`."""
    if secret.env is not None:
        if secret.env not in os.environ:
            raise ConfigError(
                f"the environment variable {secret.env}, for the setting {name}, is not set in the daemon"
            )
        return os.environ[secret.env]
    try:
        return (base_directory / (secret.file or "")).read_text(encoding="utf-8-sig").rstrip("\r\n")
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"{name} cannot be read from {secret.file} ({getattr(error, 'strerror', 'not UTF-8')})"
        ) from None
