"""Resolves a bridge's database URL. No error repeats the URL, which may have a password."""

from pathlib import Path
from typing import Final

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from qmgr.config.secrets import resolve_secret
from qmgr.config.sql import DIALECT_NAMES, SQLITE_URL_FORMS, SYSTEM_PLACEHOLDER, SqlBridge
from qmgr.errors import ConfigError

_DRIVERS: Final = {"postgresql": "postgresql+psycopg", "mysql": "mysql+pymysql", "sqlite": "sqlite+pysqlite"}
_PASSWORD_PARAMETERS: Final = ("password", "passwd", "sslpassword", "ssl_key_password")


def resolve_url(endpoint: SqlBridge, system: str, base_directory: Path = Path()) -> URL:
    """Return the URL of `endpoint` for `system`, with the bridge's driver. Raises `ConfigError`.

    A relative secret file is in `base_directory`.
    """
    text = endpoint.url if isinstance(endpoint.url, str) else resolve_secret("url", endpoint.url, base_directory)
    try:
        url = make_url(text.strip())
    except (ArgumentError, ValueError):
        raise ConfigError(
            "its url is not a SQLAlchemy URL, such as postgresql://USER:PASSWORD@HOST/DATABASE or sqlite:///FILE"
        ) from None
    driver = _DRIVERS.get(DIALECT_NAMES.get(url.drivername.partition("+")[0].lower(), ""))
    if driver is None:
        raise ConfigError("its url must begin with postgresql://, mariadb://, mysql:// or sqlite://")
    if driver.startswith("sqlite") and (url.host or not url.database):
        raise ConfigError(f"its url must be {SQLITE_URL_FORMS}")
    # The rest of such a password would be read as the host, which error messages repeat.
    if not driver.startswith("sqlite") and "@" in f"{url.host}{url.database}":
        raise ConfigError("its url has an @ in the password or the database's name. Write that as %40")
    return url.set(drivername=driver, database=url.database and url.database.replace(SYSTEM_PLACEHOLDER, system))


def redact_passwords(text: str, url: URL) -> str:
    """Return `text` with each password of `url` replaced by asterisks."""
    parameters = [value for name in _PASSWORD_PARAMETERS for value in url.normalized_query.get(name, ())]
    for password in filter(None, [url.password, *parameters]):
        text = text.replace(password, "***")
    return text
