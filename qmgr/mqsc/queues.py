"""DEFINE, ALTER and DELETE of QLOCAL, QALIAS and QREMOTE."""

from typing import Final

from qmgr.config import names
from qmgr.config.queues import QUEUE_FIELDS
from qmgr.errors import BadRequest, Conflict, UnknownQueue
from qmgr.mqsc import keywords, peers
from qmgr.mqsc.parameters import Parameters
from qmgr.mqsc.working_copy import UnresolvedReference, Values, WorkingCopy, get_initial_values

#: The description of another node's queue that is in the file only because a remote queue refers to it.
ASSUMED_DESCRIPTION: Final = "Assumed from a remote queue's definition"


def define_queue(working_copy: WorkingCopy, parameters: Parameters) -> None:
    """Apply DEFINE to a queue."""
    parameters.require_known(keywords.QUEUE_PARAMETERS)
    name, kind = names.check_queue_name(parameters.read_name()), parameters.statement.kind
    existing_values = working_copy.get_queue_table(name, working_copy.node)
    if existing_values == {"description": ASSUMED_DESCRIPTION}:
        existing_values = None
    if existing_values is not None:
        _require_kind(name, existing_values, kind)
    template = (
        working_copy.get_queue_table(template_name, working_copy.node)
        if (template_name := parameters.read_reference("LIKE"))
        else None
    )
    template = template if template is not None and get_queue_kind(template) == kind else None
    _write_queue(
        working_copy, parameters, get_initial_values(parameters, existing_values, template, tuple(QUEUE_FIELDS))
    )


def alter_queue(working_copy: WorkingCopy, parameters: Parameters) -> None:
    """Apply ALTER to a queue."""
    parameters.read_flag("FORCE")
    _write_queue(working_copy, parameters, _require_queue(working_copy, parameters))


def delete_queue(working_copy: WorkingCopy, parameters: Parameters) -> None:
    """Apply DELETE to a queue."""
    _require_queue(working_copy, parameters)
    parameters.read_flag("PURGE")
    if working_copy.is_implicit(name := parameters.read_name(), working_copy.node):
        raise Conflict(f"{name} is predefined for the node or one of its systems, and cannot be deleted.")
    working_copy.document.delete_table(("nodes", working_copy.node, "queues", name))


def _require_queue(working_copy: WorkingCopy, parameters: Parameters) -> Values:
    parameters.require_known(keywords.QUEUE_PARAMETERS)
    name = parameters.read_name()
    if (values := working_copy.get_queue_table(name, working_copy.node)) is None:
        raise UnknownQueue(_format_unknown_queue(working_copy, name))
    _require_kind(name, values, parameters.statement.kind)
    return values


def _format_unknown_queue(working_copy: WorkingCopy, name: str) -> str:
    known_names = [
        *working_copy.document.get_tables(("nodes", working_copy.node, "queues")),
        *working_copy.network.get_implicit_queues(working_copy.node),
    ]
    return names.format_unknown_name("queue", name, known_names, f" on {working_copy.node}")


def get_queue_kind(values: Values) -> str:
    """Return MQSC's object type for a queue with these keys."""
    if "target" not in values:
        return "QLOCAL"
    return "QREMOTE" if "@" in values["target"] else "QALIAS"


def _require_kind(name: str, values: Values, kind: str) -> None:
    if get_queue_kind(values) != kind:
        raise Conflict(f"{name} is a {get_queue_kind(values)}, not a {kind}.")


def _write_queue(working_copy: WorkingCopy, parameters: Parameters, values: Values) -> None:
    if (description := parameters.read_text("DESCR")) is not None:
        values["description"] = description or None
    if parameters.statement.kind == "QLOCAL":
        _read_local_settings(parameters, values)
    elif parameters.statement.kind == "QREMOTE":
        values["target"] = _read_remote_target(working_copy, parameters, values["target"] or "")
    else:
        parameters.read_choice("TARGTYPE", "QUEUE")
        values["target"] = parameters.read_reference("TARGET") or values["target"]
        if not values["target"]:
            raise BadRequest("An alias needs TARGET(queue).")
        if "@" not in values["target"] and working_copy.get_queue_table(values["target"], working_copy.node) is None:
            raise UnresolvedReference(_format_unknown_queue(working_copy, values["target"]))
    working_copy.document.update_table(("nodes", working_copy.node, "queues", parameters.read_name()), values)


def _read_local_settings(parameters: Parameters, values: Values) -> None:
    if usage := parameters.read_choice("USAGE", "NORMAL", "XMITQ"):
        values["transmission"] = usage == "XMITQ" or None
    if values.get("transmission"):
        values.update(max_depth=None, put=None, max_attempts=None)
        return
    if (depth := parameters.read_number("MAXDEPTH")) is not None:
        values["max_depth"] = depth
    if put := parameters.read_choice("PUT", "ENABLED", "DISABLED"):
        values["put"] = False if put == "DISABLED" else None
    if (attempts := parameters.read_number("BOTHRESH")) is not None:
        values["max_attempts"] = attempts or None
    if parameters.statement.get_value("GET").upper() != "DISABLED":
        parameters.read_choice("GET", "ENABLED", "DISABLED")


def _read_remote_target(working_copy: WorkingCopy, parameters: Parameters, previous_target: str) -> str:
    old_queue, _, old_node = previous_target.partition("@")
    queue, manager = parameters.read_reference("RNAME") or old_queue, parameters.read_reference("RQMNAME") or old_node
    if not queue or not manager:
        raise BadRequest("A remote queue needs RNAME(queue) and RQMNAME(node).")
    node = peers.resolve_remote_node(working_copy, parameters, manager)
    if node != working_copy.node and working_copy.get_queue_table(names.check_queue_name(queue), node) is None:
        working_copy.document.update_table(("nodes", node, "queues", queue), {"description": ASSUMED_DESCRIPTION})
        parameters.add_note(f"{node} had no queue {queue} in the file, so it was added.")
    return f"{queue}@{node}"
