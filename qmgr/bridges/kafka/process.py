"""The entry point of a Kafka bridge's process."""

import sys

from confluent_kafka import KafkaException

from qmgr.bridges.kafka.context import KafkaContext
from qmgr.bridges.kafka.destination import Destination
from qmgr.bridges.kafka.source import Source
from qmgr.bridges.process import run_bridge_process
from qmgr.config.model import KafkaDestination, KafkaSource


def _run_bridge(context: KafkaContext) -> None:
    sys.path.append(context.assignment.config_directory)
    context.load_translator()
    client = context.connect_to_node()
    try:
        if isinstance(context.assignment.endpoint, KafkaSource):
            Source(context, client).run()
        else:
            Destination(context, client).run()
    except KafkaException as error:
        context.report_failure(error.args[0].str())


if __name__ == "__main__":
    run_bridge_process(KafkaSource | KafkaDestination, KafkaContext, _run_bridge)
