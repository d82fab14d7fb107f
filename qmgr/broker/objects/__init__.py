"""The objects that AMQP clients declare at run time: queues, exchanges, bindings and subscriptions."""
