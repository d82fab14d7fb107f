"""The table [nodes.NAME.ha], and the choice of the instance that this process is."""

import os
import socket
from typing import Any, Final

from qmgr.config import names, readers
from qmgr.config.model import HighAvailability
from qmgr.config.readers import Key
from qmgr.config.secrets import read_secret
from qmgr.errors import BadRequest

INSTANCE_VARIABLE: Final = "QMGR_INSTANCE"
MIN_LEASE: Final = 2.0


def _read_lease(value: object) -> float:
    seconds = readers.read_duration(value)
    if seconds < MIN_LEASE:
        raise BadRequest(f"The lease must be {MIN_LEASE:g}s or more, not {value!r:.60}.")
    return seconds


HA_FIELDS: Final[readers.Fields] = {"postgres": read_secret, "lease": _read_lease, "instances": readers.read_any_table}
INSTANCE_FIELDS: Final[readers.Fields] = {
    "listen": readers.read_address,
    "http": readers.create_optional_reader(readers.read_address),
    "client_listen": readers.create_optional_reader(readers.read_address),
    "data": readers.read_path,
}


def get_instance_name() -> str:
    """Return the name of this process's instance: `QMGR_INSTANCE`, or else the host name."""
    return names.normalize_nfc(os.environ.get(INSTANCE_VARIABLE) or socket.gethostname())


def read_ha(value: object, key: Key) -> tuple[HighAvailability, dict[str, Any]]:
    """Return the settings in the table `value`, and the node's keys that this process's instance overrides."""
    values = readers.read_table(value, key, HA_FIELDS, ("postgres",))
    instance_tables = readers.iter_named_tables(values.pop("instances", {}), (*key, "instances"), names.check_name)
    instances = {
        name: readers.read_table(table, table_key, INSTANCE_FIELDS) for name, table, table_key in instance_tables
    }
    return HighAvailability(instances=tuple(instances), **values), instances.get(get_instance_name(), {})
