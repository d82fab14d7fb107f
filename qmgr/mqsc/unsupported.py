"""The parts of IBM MQ that have no counterpart here, and which of them would have restricted access."""

from collections.abc import Iterator
from typing import Final

from qmgr.config import Network
from qmgr.mqsc import keywords
from qmgr.mqsc.syntax import Statement

_CLUSTERS_REASON: Final = "There are no clusters: every node in the network file is known to the others."
_CLIENTS_REASON: Final = "IBM MQ's clients cannot connect. Programs use AMQP, the Python client or the HTTP API."
_TOPICS_REASON: Final = "There are no topics: classes and routes give a copy to each system that needs one."
_PROGRAMS_REASON: Final = "The node starts no programs. Run them under systemd, or as handlers of qmgr work."
_ACCESS_REASON: Final = "Access is by certificate between nodes, by Unix group on the socket, and otherwise by token."

_REASONS_BY_CHANNEL_TYPE: Final = {
    **dict.fromkeys(("SVRCONN", "CLNTCONN", "AMQP", "MQTT"), _CLIENTS_REASON),
    **dict.fromkeys(("CLUSSDR", "CLUSRCVR"), _CLUSTERS_REASON),
}
_REASONS_BY_KIND: Final = {
    **dict.fromkeys(("TOPIC", "TOPICSTR", "TPSTATUS", "SUB", "SBSTATUS", "PUBSUB"), _TOPICS_REASON),
    **dict.fromkeys(("CLUSTER", "CLUSQMGR", "QCLUSTER"), _CLUSTERS_REASON),
    **dict.fromkeys(("SERVICE", "SVSTATUS", "PROCESS"), _PROGRAMS_REASON),
    **dict.fromkeys(("AUTHINFO", "AUTHREC", "CHLAUTH", "SECURITY", "POLICY"), _ACCESS_REASON),
    "CHINIT": "The initiator is part of the node, and always runs.",
    "LISTENER": "A node listens for as long as it runs.",
    "QMODEL": "There are no dynamic queues. For replies, use request and reply.",
}
_REASONS_BY_COMMAND: Final = {
    ("RESOLVE", "CHANNEL"): "A channel is never in doubt.",
    ("MOVE", "QLOCAL"): "Use qmgr queue move.",
}

#: Parameters that restrict access, with the values that impose no restriction.
_ACCESS_PARAMETERS: Final = {
    **dict.fromkeys(("MCAUSER", "SSLPEER", "CONNAUTH", "USERID", "PASSWORD"), ("",)),
    **dict.fromkeys(("SCYEXIT", "MSGEXIT", "SENDEXIT", "RCVEXIT", "CHADEXIT", "SSLCRLNL"), ("",)),
    "CHLAUTH": ("DISABLED",),
    "GET": ("ENABLED",),
    "PUT": ("ENABLED",),
    "PUTAUT": ("DEF",),
    "SPLPROT": ("PASSTHRU",),
    "PUB": ("ENABLED", "ASPARENT"),
    "SUB": ("ENABLED", "ASPARENT"),
}


def get_ignore_reason(statement: Statement, supported: bool) -> str | None:
    """Return why the whole command is ignored, or None if it applies."""
    if not supported:
        return _REASONS_BY_COMMAND.get((statement.verb, statement.kind)) or _REASONS_BY_KIND.get(
            statement.kind, "It has no counterpart."
        )
    if statement.verb == "DISPLAY":
        return None
    if keywords.is_built_in(statement.name):
        return "This is one of IBM MQ's own objects."
    if statement.get_value("TARGTYPE").upper() == "TOPIC":
        return _TOPICS_REASON
    if (statement.verb, statement.kind) == ("DEFINE", "QREMOTE") and _is_queue_manager_alias(statement):
        return "Node aliases are not supported. To reach one node through another, set its via."
    return _REASONS_BY_CHANNEL_TYPE.get(statement.get_value("CHLTYPE").upper())


def _is_queue_manager_alias(statement: Statement) -> bool:
    return bool(statement.get_value("RQMNAME")) and not statement.get_value("RNAME") and not statement.get_value("LIKE")


def iter_unenforced_restrictions(statement: Statement, unused_parameters: list[str], network: Network) -> Iterator[str]:
    """Yield each access restriction that the command requests in `unused_parameters`."""
    if statement.verb not in ("DEFINE", "ALTER", "SET", "DELETE"):
        return
    if statement.kind in ("AUTHINFO", "AUTHREC", "CHLAUTH", "POLICY"):
        yield f"this {statement.kind} rule. Any user of the node's socket may use every queue."
        return
    for parameter in unused_parameters:
        # The value is not shown: it may be a password.
        if (
            parameter in _ACCESS_PARAMETERS
            and statement.get_value(parameter).upper() not in _ACCESS_PARAMETERS[parameter]
        ):
            yield f"{parameter} would have restricted access, and does not."
    if statement.get_value("SSLCIPH") and network.insecure:
        yield "SSLCIPH requests TLS, but the network file sets insecure = true: this traffic is unencrypted."
