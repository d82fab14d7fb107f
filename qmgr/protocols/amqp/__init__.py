"""What AMQP 0-9-1 and AMQP 1.0 share: sessions, publishers, consumers and transactions, with no frames and no I/O.

A protocol authenticates through `Gateway`, opens one `GatewaySession` for each connection, and translates its frames
to calls of that session. These rules hold throughout the package:

- The operations of one session take effect in the order of their calls, provided that the protocol makes no call while
  `GatewaySession.is_waiting`. Its input steps do that with `while session.is_waiting: yield True` after each frame.
- A method raises `QmgrError` for what it can check at once. Other errors go to its callback.
- A callback may run before the method returns, or in a later loop iteration. It may write to the connection's
  `OutputBuffer` at once, since that output is held until the changes that it reveals are durable.
"""
