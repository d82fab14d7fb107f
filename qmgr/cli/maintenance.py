"""`qmgr backup`, `restore`, `verify` and `salvage`."""

from pathlib import Path
from shlex import quote
from typing import Final

import click

from qmgr import config
from qmgr.cli import audit_notes, context
from qmgr.cli.output import format_count, format_timestamp, json_option, print_json, print_line
from qmgr.cli.progress import show_stages
from qmgr.config.units import format_size
from qmgr.errors import Corrupt
from qmgr.maintenance import archive
from qmgr.maintenance.backup import create_backup, verify_backup
from qmgr.maintenance.commit_file import check_last_commit
from qmgr.maintenance.findings import Verification
from qmgr.maintenance.restore import has_file_damage
from qmgr.maintenance.restore import restore_store as restore_store
from qmgr.maintenance.salvage import salvage_store
from qmgr.maintenance.verify import verify_directory
from qmgr.store.files import DATA_FILE

_PATH: Final = click.Path(path_type=Path, readable=False)


@click.command("backup")
@click.argument("output_directory", metavar="DIR", type=_PATH)
@click.option("--replace", is_flag=True, help="Replace this node's backup in DIR, once the new one is complete.")
@json_option
def back_up_store(output_directory: Path, replace: bool, as_json: bool) -> None:
    """Write the node's store to DIR/NODE.backup, and verify it. The node may be running."""
    node = _get_node()
    with show_stages() as report_progress:
        result = create_backup(node.name, node.data, output_directory, replace=replace, progress=report_progress)
    if as_json:
        print_json(result)
    else:
        _print_findings(result.verification)
        contents = _format_contents(result.verification)
        print_line(f"Backed up {result.node} to {result.path} ({format_size(result.bytes)}): {contents}.")
    _exit_if_damaged(result.verification, as_json, "The store is damaged, and so is this backup of it.")


@click.command("restore")
@click.argument("source", metavar="DIR", type=_PATH)
@click.option("--discard", is_flag=True, help="Do not keep the store that is replaced.")
@click.option("--accept-damage", is_flag=True, help="Restore a backup even if some of its records are damaged.")
@click.option("--backup-tokens", is_flag=True, help="Keep the backup's HTTP tokens, even any revoked since.")
@json_option
def restore_backup(source: Path, discard: bool, accept_damage: bool, backup_tokens: bool, as_json: bool) -> None:
    """Replace the stopped node's store with its backup in DIR.

    DIR may also be the backup's own file, or a copy of the node's data directory.
    """
    node = _get_node()
    with show_stages() as report_progress:
        result = restore_store(
            node.name,
            node.data,
            source,
            keep=not discard,
            accept_damage=accept_damage,
            backup_tokens=backup_tokens,
            progress=report_progress,
        )
    if as_json:
        print_json(result)
        return
    _print_findings(result.verification)
    as_of = f", as of {format_timestamp(result.taken_at)}" if result.taken_at else ""
    print_line(f"Restored {result.node} from {result.source}{as_of}: {_format_contents(result.verification)}.")
    if result.kept:
        print_line(f"The store that it replaced is in {result.kept}. To revert: qmgr restore {quote(result.kept)}")
        print_line(
            f"To deliver the messages that only that store has, once the node runs: qmgr salvage {quote(result.kept)}"
        )
    if result.tokens_left_out:
        print_line(
            f"Left out these tokens, which were or may have been revoked since: {', '.join(result.tokens_left_out)}. "
            "Create new ones or, if none was revoked, restore again with --backup-tokens."
        )
    if node.ha:
        print_line(
            f"{node.name} has `ha`. If PostgreSQL has its log, that log wins: the instance sets this store aside and "
            "loads the current one. To go back to the backup, give the node an empty database, and start this "
            "instance first."
        )
    print_line(
        "Start the node. Its peers resend what it lacks, and `qmgr status` then gives the period to publish again."
    )


@click.command("verify")
@click.argument("source", metavar="[DIR]", type=_PATH, required=False)
@json_option
def verify_store(source: Path | None, as_json: bool) -> None:
    """Check the node's store, or its backup in DIR, and list any damaged messages. The node may be running."""
    with show_stages() as report_progress:
        if source is None or (source / DATA_FILE).exists():
            result = verify_directory(source or _get_node().data, report_progress)
        else:
            result = verify_backup(
                source if source.is_file() else archive.find_backup(source, _get_node().name), report_progress
            )
    if source is None and not has_file_damage(result):
        network = context.load_network()
        if lost_commits := check_last_commit(network, context.get_node_name(network)):
            result.add_finding(lost_commits)
    if as_json:
        print_json(result)
    elif result.is_valid:
        print_line(f"The store of {result.node} is sound: {_format_contents(result)}.")
    else:
        _print_findings(result)
    fault_count_text = format_count(len(result.findings) + result.more_findings, "fault")
    _exit_if_damaged(result, as_json, f"The store is damaged: {fault_count_text}. {_choose_advice(result)}")


@click.command("salvage")
@click.argument("source", metavar="DIR", type=_PATH)
@json_option
def salvage_messages(source: Path, as_json: bool) -> None:
    """Import the undelivered messages of the store in DIR into the running node, with their ids.

    DIR is the data directory of a damaged, renamed or retired node, a replaced-TIME directory, or a backup. It is not
    changed. Messages that the node already has are skipped, so the command can be run again.
    """
    with show_stages() as report_progress:
        result = salvage_store(context.get_client(), source, report_progress)
    detail = f"source={source} node={result.source_node} salvaged={result.salvaged} duplicates={result.duplicates}"
    audit_notes.record_command(context.load_network(), "salvage", detail)
    if as_json:
        print_json(result)
    else:
        for finding in result.findings:
            _print_finding(finding.destination, finding.count, finding.text, finding.ids)
        if result.more_findings:
            print_line(f"And {result.more_findings:,} more.")
        print_line(
            f"Salvaged {format_count(result.salvaged)} from the store of {result.source_node} in {result.source}. "
            f"{result.node} already had {result.duplicates:,}, and {result.expired:,} had expired."
        )
        if result.unplaced:
            print_line(
                f"Could not import {format_count(result.unplaced)}. Remove the cause, and run this again.", err=True
            )
        if result.unreadable:
            print_line(
                f"Could not read {format_count(result.unreadable)}. Put those again from their source.", err=True
            )
    if result.findings:
        raise click.exceptions.Exit(Corrupt.exit_status)


def _get_node() -> config.Node:
    network = context.load_network()
    return network.nodes[context.get_node_name(network)]


def _choose_advice(result: Verification) -> str:
    if has_file_damage(result):
        return "Restore an undamaged backup, then run qmgr salvage on this store."
    if all(finding.kind in ("content", "journal", "incident") for finding in result.findings):
        return "Put those messages again from their source."
    return "The node repairs its store when it reads a record that fails its checksum, and reports the lost messages."


def _format_contents(result: Verification) -> str:
    return f"{format_count(result.messages)} waiting, {result.history:,} in history"


def _print_findings(result: Verification) -> None:
    for finding in result.findings:
        _print_finding(finding.queue, len(finding.ids), finding.text, finding.ids)
    if result.more_findings:
        print_line(f"And {result.more_findings:,} more.")


def _print_finding(queue: str | None, message_count: int, text: str, message_ids: list[str]) -> None:
    labels = [f"queue {queue}"] if queue else []
    labels += [format_count(message_count)] if message_count else []
    print_line(f"{', '.join(labels)}: {text}" if labels else text)
    for message_id in message_ids:
        print_line(f"  {message_id}")


def _exit_if_damaged(result: Verification, as_json: bool, summary: str) -> None:
    if not result.is_valid:
        if not as_json:
            print_line(summary, err=True)
        raise click.exceptions.Exit(Corrupt.exit_status)
