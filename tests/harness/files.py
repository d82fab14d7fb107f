"""Network files that many tests share. Append tables to them."""

FAST_RETRIES = """
[defaults.channel]
retry_min = "20ms"
retry_max = "200ms"
message_retry = "50ms"
"""

#: Both nodes have an address, so both directions are sender -> receiver.
TWO_NODES = f"""insecure = true
{FAST_RETRIES}
[nodes.HQ]
address = "<HQ>"
[nodes.HQ.queues.ORDERS]

[nodes.SHOP1]
address = "<SHOP1>"
[nodes.SHOP1.queues.PRICES]
"""

#: A single node with one queue and no channels.
ONE_NODE = """insecure = true
[nodes.HQ]
[nodes.HQ.queues.ORDERS]
"""
