"""AMQP 1.0, with the conventions that JMS clients add to it. It only translates frames for `qmgr.protocols.amqp`."""
