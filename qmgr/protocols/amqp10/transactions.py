"""The local transactions of one connection. A transaction may span the connection's sessions."""

from collections.abc import Callable
from itertools import count

from qmgr.client.message import Message
from qmgr.errors import QmgrError
from qmgr.protocols.amqp.session import GatewaySession
from qmgr.protocols.amqp10.errors import Condition, LinkFailure
from qmgr.protocols.amqp10.outcomes import Settlement
from qmgr.protocols.amqp10.performatives import Accepted, TransactionalState


class LocalTransaction:
    """A transaction that has been declared and not yet discharged."""

    def __init__(self, gateway_session: GatewaySession, transaction_id: bytes, coordinator: object) -> None:
        self.transaction_id = transaction_id
        #: The link that declared it.
        self.coordinator = coordinator
        self.work = gateway_session.begin_transaction()
        #: The encoded state of a message that has joined the transaction.
        self.accepted_state = TransactionalState(transaction_id, Accepted()).encode()
        self._first_error: Exception | None = None
        self._completion_callbacks: list[Callable[[bool], object]] = []

    def mark_failed(self, error: Exception) -> None:
        """Make the commit fail with `error`. JMS clients do not wait for the result of each send."""
        self._first_error = self._first_error or error

    def add_settlement(
        self, messages: list[Message], settlement: Settlement, on_completion: Callable[[bool], object]
    ) -> None:
        """Settle `messages` at the commit. `on_completion` receives whether the transaction has committed."""
        self._completion_callbacks.append(on_completion)
        try:
            self.work.settle_messages(messages, *settlement)
        except QmgrError as error:
            self.mark_failed(error)

    def commit(self, on_result: Callable[[Exception | None], object]) -> None:
        """Commit and pass None to `on_result`, or roll back and pass the reason."""

        def report_result(error: Exception | None) -> None:
            self._report_completion(is_committed=error is None)
            on_result(error)

        if self._first_error:
            self.work.roll_back()
            report_result(self._first_error)
        else:
            self.work.commit(report_result)

    def roll_back(self) -> None:
        """Discard the publishes and the settlements."""
        self.work.roll_back()
        self._report_completion(is_committed=False)

    def _report_completion(self, *, is_committed: bool) -> None:
        for callback in self._completion_callbacks:
            callback(is_committed)


class TransactionTable:
    """The open transactions, by id."""

    def __init__(self, gateway_session: GatewaySession) -> None:
        self._gateway_session = gateway_session
        self._transactions: dict[bytes, LocalTransaction] = {}
        self._numbers = count(1)

    def declare_transaction(self, coordinator: object) -> LocalTransaction:
        """Return a new transaction of the link `coordinator`. Raises `QuotaExceeded`."""
        transaction_id = next(self._numbers).to_bytes(8)
        transaction = LocalTransaction(self._gateway_session, transaction_id, coordinator)
        self._transactions[transaction_id] = transaction
        return transaction

    def get_transaction(self, transaction_id: bytes) -> LocalTransaction:
        """Return the open transaction with this id, or raise `LinkFailure`."""
        transaction = self._transactions.get(transaction_id)
        if transaction is None:
            raise LinkFailure(
                Condition.UNKNOWN_TRANSACTION, f"No transaction with txn-id={transaction_id.hex():.64} is open."
            )
        return transaction

    def pop_transaction(self, transaction_id: bytes) -> LocalTransaction:
        """As `get_transaction`, and remove it from the table."""
        return self._transactions.pop(self.get_transaction(transaction_id).transaction_id)

    def roll_back_transactions(self, coordinator: object) -> None:
        """Roll back the open transactions of the link `coordinator`."""
        for transaction in [item for item in self._transactions.values() if item.coordinator is coordinator]:
            self.pop_transaction(transaction.transaction_id).roll_back()
