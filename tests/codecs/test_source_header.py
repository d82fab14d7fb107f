"""A publisher cannot forge the header qmgr_source."""

import pytest

from qmgr.codecs.amqp10_sections import APPLICATION_PROPERTIES, VALUE
from qmgr.codecs.selector_variables import build_selector_variables
from qmgr.codecs.values import Described
from tests.codecs.messages import (
    deliver_message,
    deliver_parsed,
    parse_amqp091,
    parse_amqp10,
    read_as_amqp091,
    read_as_amqp10,
)

HEADERS = {"qmgr_source": "other", "shop": "17"}
MESSAGE_BUILDERS = {
    "native": lambda: deliver_message(fields={"headers": HEADERS}),
    "amqp091": lambda: deliver_parsed(parse_amqp091(headers=HEADERS)),
    "amqp10": lambda: deliver_parsed(parse_amqp10(Described(APPLICATION_PROPERTIES, HEADERS), Described(VALUE, "a"))),
}


@pytest.mark.parametrize("protocol", MESSAGE_BUILDERS)
def test_source_header_of_a_put_is_omitted(protocol):
    message = MESSAGE_BUILDERS[protocol]()
    assert read_as_amqp091(message)["headers"] == {"shop": "17"}
    assert read_as_amqp10(message)[APPLICATION_PROPERTIES] == {"shop": "17"}
    variables = build_selector_variables(message.received.segment, 0, message.received.delivery.envelope, 4)
    assert variables["shop"] == "17"
    assert "qmgr_source" not in variables
