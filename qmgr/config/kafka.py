"""The [kafka] section: topics that feed a system's routes, and topics that drain a system's inbox."""

import re
from typing import Final

from qmgr.config import readers
from qmgr.config.bridges import BridgeSection, create_bridge_reader, create_source_reader
from qmgr.config.model import KafkaDestination, KafkaSource, Secret
from qmgr.config.secrets import is_secret_table, read_secret
from qmgr.errors import BadRequest


def _read_brokers(value: object) -> tuple[str, ...]:
    if brokers := readers.create_list_reader(readers.read_address)(value):
        return brokers
    raise BadRequest('List at least one broker, as in ["kafka1:9092"].')


def _read_topic(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", topic := readers.read_text(value)):
        raise BadRequest(
            f"Invalid topic {topic!r:.60}: use up to 249 Latin letters, digits, dots, dashes and underscores."
        )
    return topic


def _read_translator(value: object) -> str:
    if not re.fullmatch(r"[\w.]+:\w+", function := readers.read_text(value)):
        raise BadRequest(f'Expected a Python function as "module:function", not {function!r:.60}.')
    return function


def _read_settings(value: object, prefix: str = "") -> dict[str, str | Secret]:
    """TOML reads an unquoted `sasl.username` as a table in a table, so those are flattened again."""
    values: dict[str, str | Secret] = {}
    for part, raw_value in readers.read_any_table(value).items():
        name = prefix + part
        if name.removeprefix("topic.") in _RESERVED_SETTINGS:
            raise BadRequest(f"The bridge sets {name} itself, since its guarantees depend on it.")
        if is_secret_table(raw_value):
            values[name] = read_secret(raw_value)
        elif isinstance(raw_value, dict):
            values |= _read_settings(raw_value, f"{name}.")
        elif _SECRET_SETTING.search(name):
            raise BadRequest(
                f'This file is sent to every node, so specify {name} as {{ file = "..." }} or {{ env = "..." }}.'
            )
        elif isinstance(raw_value, (str, int, float)):
            values[name] = str(raw_value).lower() if isinstance(raw_value, bool) else str(raw_value)
        else:
            raise BadRequest(f"{name} must be text, a number or a boolean.")
    return values


_SECRET_SETTING: Final = re.compile(r"(password|passphrase|secret|key\.pem|jaas\.config)$")
_RESERVED_SETTINGS: Final = frozenset(
    {
        *("bootstrap.servers", "metadata.broker.list", "client.id", "statistics.interval.ms"),
        *("group.id", "group.instance.id", "auto.offset.reset", "enable.auto.commit", "enable.auto.offset.store"),
        *("enable.idempotence", "acks", "request.required.acks", "transactional.id", "delivery.report.only.error"),
        *("delivery.timeout.ms", "message.timeout.ms"),
    }
)

DESTINATION_FIELDS: Final[readers.Fields] = {
    "brokers": _read_brokers,
    "topic": _read_topic,
    "system": readers.read_name,
    "client_id": readers.read_name,
    "translator": _read_translator,
    "settings": _read_settings,
}
SOURCE_FIELDS: Final[readers.Fields] = {
    **DESTINATION_FIELDS,
    "class": readers.read_name,
    "consumers": readers.create_integer_reader(1, 64),
    "auto_offset_reset": readers.create_choice_reader("earliest", "latest"),
}
_REQUIRED_KEYS: Final = ("brokers", "topic", "system")


SECTION: Final = BridgeSection(
    "kafka",
    create_source_reader(KafkaSource, SOURCE_FIELDS, _REQUIRED_KEYS),
    create_bridge_reader(KafkaDestination, DESTINATION_FIELDS, _REQUIRED_KEYS),
)
