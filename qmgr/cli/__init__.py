"""The command line: the root command and the table of subcommands."""

import gc
import os
from typing import Final

import click

from qmgr.cli import completion, fleet_remote
from qmgr.cli.root import CommandEntry, RootGroup
from qmgr.config.ha import INSTANCE_VARIABLE
from qmgr.version import VERSION

#: The commands, by section of the help. A command's module, in this package, is imported only when the command runs.
COMMANDS: Final = {
    "Setting up": [
        CommandEntry("demo", "demo:start_demo", "Run two nodes, crash one, and verify delivery"),
        CommandEntry("init", "setup:init_network", "Write a starter network file, with certificates"),
        CommandEntry("check", "setup:check_network", "Validate the network file, and show its channels"),
        CommandEntry("run", "run:run_node", "Run a node"),
        CommandEntry("reload", "run:reload_node", "Apply the network file to the running node"),
    ],
    "Messages": [
        CommandEntry("put", "put:put_messages", "Put messages on a queue"),
        CommandEntry("publish", "put:publish_messages", "Send messages by the route table"),
        CommandEntry("request", "put:send_request", "Publish, and wait for the reply"),
        CommandEntry("register", "put:register_object", "Record that an object changed"),
        CommandEntry("get", "get:get_messages", "Get messages from a queue"),
        CommandEntry("trace", "trace:trace_message", "Show where a message is, and why"),
        CommandEntry("work", "work:run_worker", "Run a system's handlers"),
    ],
    "Operating": [
        CommandEntry("status", "status:show_status", "Show the node's health"),
        CommandEntry("channel", "channel:channel", "List, show, start, stop, ping, reset and replay channels"),
        CommandEntry("queue", "queue:queue", "List, browse, purge, move and delete queues"),
        CommandEntry("message", "message:message", "List, search, resend, retry, cancel and delete messages"),
        CommandEntry("exchange", "objects:exchange", "List and delete the exchanges of AMQP clients"),
        CommandEntry("binding", "objects:binding", "List and delete the bindings of AMQP clients"),
        CommandEntry("connection", "connection:connection", "List and close the connections of network clients"),
        CommandEntry("consumer", "connection:consumer", "List the consumers of AMQP clients"),
        CommandEntry("incident", "incident:incident", "List and clear notices of damage, restores and gaps"),
        CommandEntry("audit", "audit:list_audit", "Show who changed what, and when"),
        CommandEntry("class", "catalog:message_class", "List, add and remove message classes"),
        CommandEntry("system", "catalog:system", "List, add and remove systems"),
        CommandEntry("route", "route:route", "List, add and remove routes"),
        CommandEntry("kafka", "bridges:kafka", "List, start and stop Kafka bridges"),
        CommandEntry("files", "bridges:files", "List, start and stop file bridges"),
        CommandEntry("sql", "sql:sql", "Operate SQL bridges, and print their tables' DDL"),
        CommandEntry("mqsc", "mqsc:mqsc", "Run IBM MQ commands"),
    ],
    "The fleet": [
        CommandEntry("node", "fleet_nodes:node", "List, add, invite and remove nodes"),
        CommandEntry("join", "enrolment:join_fleet", "Enrol this machine with a code from the managing node"),
        CommandEntry("config", "fleet_config:config", "Push the network file, and show each node's version"),
    ],
    "Maintenance": [
        CommandEntry("ha", "ha:ha", "Show the instances of a highly available node, and switch over"),
        CommandEntry("backup", "maintenance:back_up_store", "Back up the store, even while the node runs"),
        CommandEntry("restore", "maintenance:restore_backup", "Replace the store with a backup"),
        CommandEntry("verify", "maintenance:verify_store", "Check the store or a backup, and list damaged messages"),
        CommandEntry("salvage", "maintenance:salvage_messages", "Import the undelivered messages of another store"),
        CommandEntry("tls", "tls:tls", "Create, renew and revoke certificates"),
        CommandEntry("token", "token:token", "Create, list and revoke the tokens of network clients"),
        CommandEntry(
            "completion",
            "completion:print_completion_script",
            "Print the script that completes commands and names in a shell",
        ),
    ],
}


def _select_instance(context: click.Context, option: click.Parameter, name: str | None) -> None:
    # Every later read of the network file, also by a child process, must apply the same instance's keys.
    if name:
        os.environ[INSTANCE_VARIABLE] = name


@click.group("qmgr", cls=RootGroup, sections=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "-c",
    "--config",
    metavar="FILE",
    type=click.Path(readable=False),
    help="The network file, or a node's qmgrs:// URL. Default: QMGR_CONFIG, ./qmgr.toml, /etc/qmgr/qmgr.toml.",
)
@click.option(
    "-n",
    "--node",
    metavar="NODE",
    shell_complete=completion.complete_nodes,
    help="The node on this machine. Default: QMGR_NODE, or the only one here.",
)
@click.option(
    "--instance",
    metavar="NAME",
    expose_value=False,
    callback=_select_instance,
    help="Which instance of a node with `ha` this is. Default: QMGR_INSTANCE, or the host name.",
)
@fleet_remote.on_option
@click.version_option(VERSION, message="qmgr %(version)s")
def cli(config: str | None, node: str | None) -> None:
    """A queue manager that delivers durable messages between sites with unreliable links."""


def main() -> None:
    """Run the command line, and exit with its status."""
    # Otherwise the interpreter scans every imported module for garbage as it exits.
    gc.freeze()
    cli(prog_name="qmgr")
