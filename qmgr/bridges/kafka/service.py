"""The daemon's service that stores the offsets of Kafka sources, and the intents of Kafka destinations."""

from qmgr.bridges.kafka import intents, offset_store
from qmgr.bridges.kafka.offsets import CommitRecords, GetCheckpoint, GetSourceHistory, ReplaceCheckpoint
from qmgr.broker.context import HandlerContext, HandlerTable
from qmgr.config import Network
from qmgr.server.service import CommitStep, Service


class KafkaStateService(Service):
    """Handles the requests of the bridges' processes, and records on which nodes each source has run."""

    def __init__(self, context: HandlerContext) -> None:
        self._context = context

    def reconfigure(self, network: Network) -> CommitStep:
        return self._apply_config

    def get_handlers(self) -> HandlerTable:
        return {
            GetCheckpoint: offset_store.get_checkpoint,
            GetSourceHistory: offset_store.get_source_history,
            ReplaceCheckpoint: offset_store.replace_checkpoint,
            CommitRecords: offset_store.commit_records,
            **intents.HANDLERS,
        }

    def _apply_config(self) -> None:
        offset_store.record_source_nodes(self._context)
        offset_store.mark_moved_sources(self._context)
