"""Output waits for the commit that it depends on. The test decides when, and in which order, commits are written."""

import errno
import shutil
from contextlib import closing
from itertools import count, pairwise
from random import Random
from unittest.mock import patch

import msgspec
import pytest

from qmgr import config
from qmgr.api import ids
from qmgr.api.messaging import Put, Target
from qmgr.api.operating import ListQueues
from qmgr.api.request import ReplyFrame
from qmgr.broker import commit_pipeline
from qmgr.errors import StoreFailed
from qmgr.maintenance.commit_file import open_commit_files
from qmgr.platform import fsutil
from qmgr.protocols.local.connection import ClientConnection
from qmgr.store.commits import MAX_PENDING_COMMITS, InlineExecutor
from qmgr.store.environment import Environment
from qmgr.store.errors import DamagedRecord, ReopenRequired
from qmgr.store.journal import HEADER_SIZE, JOURNAL_FILE
from tests.harness.brokers import create_broker
from tests.harness.files import ONE_NODE
from tests.simulation.clients import create_batch, encode_request


class ManualExecutor(InlineExecutor):
    """Runs a commit only when the test requests it, or when the node blocks on it."""

    def __init__(self):
        self.commits = []

    def start_commit(self, commit):
        self.commits.append(commit)

    def wait_for_commit(self, commit):
        if not commit.is_done:
            super().start_commit(commit)


class PipelinedNode:
    """A broker with one client connection, for which this object is the transport."""

    def __init__(self, directory):
        self.network = config.parse_network(ONE_NODE, directory / "qmgr.toml")
        self.data = self.network.nodes["HQ"].data
        self.now = 1000.0
        #: The numbers of the requests whose replies have been released, in order. They count from 1.
        self.replied_numbers = []
        self._numbers = count(1)
        self._random = Random(0)
        self._start()

    def _start(self):
        self.executor = ManualExecutor()
        environment = Environment(
            lambda: self.now, lambda: 1.8e9 + self.now, self._random, commit_executor=self.executor
        )
        self.broker = create_broker(self.network, "HQ", environment)
        self.broker.apply_config(self.network)
        self._connection = ClientConnection(self.broker, self, "a test")
        self.broker.run_iteration()
        self.broker.write_checkpoint()
        self.commits = self.executor.commits = []

    def send(self, frames):
        replies = [msgspec.msgpack.decode(frame[4:], type=ReplyFrame) for frame in frames]
        assert not any(reply.error for reply in replies)
        self.replied_numbers += [reply.number for reply in replies]

    def send_request(self, request, seconds=2 * commit_pipeline.MIN_LINGER):
        """Advance the clock by `seconds`, and handle `request` in a separate loop iteration."""
        self.now += seconds
        assert self.broker.can_accept_input
        self._connection.receive_data(encode_request(next(self._numbers), request))
        self.broker.run_iteration()

    def put(self, body=b"body", **options):
        batch_id = ids.build_batch_id(int(self.now * 1000), self._random.getrandbits(58))
        self.send_request(Put(Target("ORDERS"), [create_batch(batch_id, [body])]), **options)

    def write_commit(self, index):
        self.executor.wait_for_commit(self.commits[index])
        self.broker.commits.complete_commits()
        self.broker.run_iteration()

    def crash(self):
        """Close the store, and discard the commits that have not been written."""
        for commit in self.commits:
            commit.is_done = True
        self.broker.store.close()

    def restart(self):
        self.crash()
        self._start()

    def get_depth(self):
        return sum(subqueue.state.depth for subqueue in self.broker.queues.get_local_queue("ORDERS").subqueues.values())


@pytest.fixture
def node(tmp_path):
    node = PipelinedNode(tmp_path)
    yield node
    node.crash()


def raise_io_error(*arguments):
    raise OSError(errno.EIO, "Input/output error")


def test_reply_waits_for_its_commit_and_all_earlier_ones(node):
    for _ in range(3):
        node.put()
    node.write_commit(1)
    assert node.replied_numbers == []
    node.write_commit(0)
    assert node.replied_numbers == [1, 2]
    node.write_commit(2)
    assert node.replied_numbers == [1, 2, 3]


def test_read_only_reply_waits_only_for_the_writes_that_it_saw(node):
    node.send_request(ListQueues("*"))
    assert node.replied_numbers == [1]
    node.put()
    node.send_request(ListQueues("*"))
    node.put()
    assert node.replied_numbers == [1]
    node.write_commit(0)
    assert node.replied_numbers == [1, 2, 3]


def test_requests_within_the_linger_share_the_next_commit(node):
    node.put()
    node.put(seconds=0)
    node.send_request(ListQueues("*"), seconds=0)
    node.put(seconds=0)
    assert len(node.commits) == 1
    assert node.broker.run_iteration() == node.now + commit_pipeline.MIN_LINGER
    node.write_commit(0)
    assert node.replied_numbers == [1]
    node.write_commit(1)
    assert node.replied_numbers == [1, 2, 3, 4]


def test_pending_commits_are_limited_and_the_node_waits_without_spinning(node):
    for _ in range(MAX_PENDING_COMMITS + 5):
        node.put()
    assert len(node.commits) == MAX_PENDING_COMMITS
    assert node.broker.run_iteration() > node.now


def test_failed_sync_withholds_the_replies_of_later_commits(node):
    node.put()
    node.put()
    node.write_commit(1)
    with patch.object(fsutil, "sync_data", raise_io_error), pytest.raises(StoreFailed, match="Input/output error"):
        node.write_commit(0)
    for step in node.broker.run_iteration, node.broker.commits.complete_commits, node.broker.shut_down:
        with pytest.raises(StoreFailed):
            step()
    assert node.replied_numbers == []


def test_failed_journal_write_is_confirmed_only_by_a_checkpoint(node):
    node.put()
    node.put()
    node.write_commit(1)
    with patch.object(fsutil, "write_vectors_at", raise_io_error):
        node.write_commit(0)
    assert node.replied_numbers == []
    assert node.commits[2].is_checkpoint
    node.write_commit(2)
    assert node.replied_numbers == [1, 2]
    node.restart()
    assert node.get_depth() == 2


def test_crash_discards_the_commits_after_an_unwritten_one_without_an_incident(node):
    for _ in range(4):
        node.put()
    for index in 0, 2, 3:
        node.write_commit(index)
    node.restart()
    assert node.replied_numbers == [1]
    assert node.get_depth() == 1
    assert node.broker.store.db.recovered_journal.torn_at
    assert not node.broker.store.incidents.by_number


def test_damage_is_reported_if_any_later_record_counts_the_commit_as_durable(node):
    node.put(b"damaged" * 10)
    node.put()
    node.write_commit(0)
    node.put()
    node.write_commit(1)
    node.write_commit(2)
    with (node.data / JOURNAL_FILE).open("r+b") as file:
        file.seek(HEADER_SIZE)
        file.write(bytes(20))
    node.restart()
    assert node.get_depth() == 2
    assert "journal_damage" in [incident.kind for incident in node.broker.store.incidents.by_number.values()]


def test_deleted_store_is_written_back_with_its_pending_commits(node):
    node.put()
    node.write_commit(0)
    node.put()
    node.put()
    shutil.rmtree(node.data)
    node.write_commit(1)
    node.write_commit(2)
    with pytest.raises(ReopenRequired):
        node.write_commit(3)
    assert node.replied_numbers == [1]
    node.restart()
    assert node.get_depth() == 3


def test_damage_found_during_a_pending_commit_withholds_its_reply(node):
    node.put()
    with pytest.raises(DamagedRecord):
        node.broker.store.db.report_damage("entries")
    with pytest.raises(DamagedRecord):
        node.write_commit(0)
    assert node.replied_numbers == []


def test_shutdown_commits_and_releases_everything(node):
    node.put()
    node.put(seconds=0)
    node.broker.shut_down()
    assert node.replied_numbers == [1, 2]
    node.restart()
    assert node.get_depth() == 2


def test_commit_file_never_names_a_pending_commit(node):
    commit_files = open_commit_files(node.broker.store, node.network)
    node.put()
    node.put()
    node.write_commit(0)
    for commit_file in commit_files:
        with closing(commit_file):
            commit_file.record_commit()
    node.restart()
    for commit_file in open_commit_files(node.broker.store, node.network):
        with closing(commit_file):
            assert not commit_file.is_store_older()
    assert commit_files


def test_store_access_during_a_checkpoint_waits_for_it_and_belongs_to_the_next_commit(node):
    node.put(seconds=commit_pipeline.IDLE_COMMIT_INTERVAL)
    assert node.commits[0].is_checkpoint
    assert not node.broker.can_accept_input
    node.broker.store.db.open_table("notes").put(b"late", b"write")
    assert node.commits[0].is_done
    node.restart()
    assert node.get_depth() == 1
    assert node.broker.store.db.open_table("notes").get(b"late") is None


def test_input_stops_while_too_much_output_is_held(node, monkeypatch):
    monkeypatch.setattr(commit_pipeline, "MAX_HELD_BYTES", 10_000)
    node.put()
    request_count = 1
    while node.broker.can_accept_input:
        node.send_request(ListQueues("*"), seconds=0)
        request_count += 1
        assert request_count < 100
    node.write_commit(0)
    assert len(node.replied_numbers) == request_count
    assert node.broker.can_accept_input
    assert node.broker.output_buffers.held_bytes == 0


def test_steady_commits_postpone_checkpoint_up_to_a_limit(node):
    interval = commit_pipeline.CHECKPOINT_DELAY / 2
    checkpoint_times = [node.now]
    while len(checkpoint_times) < 3:
        node.put(seconds=interval)
        if node.commits[-1].is_checkpoint:
            checkpoint_times.append(node.now)
        node.write_commit(-1)
        assert node.now - checkpoint_times[-1] < commit_pipeline.MAX_CHECKPOINT_DELAY + 2 * interval
    assert min(end - start for start, end in pairwise(checkpoint_times)) >= commit_pipeline.MAX_CHECKPOINT_DELAY
    node.put(seconds=interval)
    node.write_commit(-1)
    node.now += commit_pipeline.CHECKPOINT_DELAY
    node.broker.run_iteration()
    assert node.commits[-1].is_checkpoint
