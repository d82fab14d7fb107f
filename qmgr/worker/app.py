"""The registry of one system's handlers."""

import inspect
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Literal, TypeVar

from qmgr.client.asynchronous import AsyncClient
from qmgr.client.message import Message
from qmgr.client.sync import Client
from qmgr.config import names
from qmgr.errors import BadRequest
from qmgr.worker.results import Publication

HandlerResult = Publication | Iterable[Publication] | None
HandlerFunction = Callable[[Message], HandlerResult | Awaitable[HandlerResult] | AsyncIterable[Publication]]
F = TypeVar("F", bound=HandlerFunction)


@dataclass(slots=True)
class Handler:
    """A handler function, and how to call it."""

    function: HandlerFunction
    is_outgoing: bool
    is_async: bool
    is_enabled: bool


class App:
    """The handlers of the system `system`, which `qmgr work` runs.

    Async handlers share one event loop, of the library `async_library`. With `selector`, a condition in JMS syntax, the
    app receives only the matching messages of the inbox, and leaves the others for other consumers.
    """

    def __init__(
        self, system: str, *, async_library: Literal["asyncio", "trio"] = "asyncio", selector: str | None = None
    ) -> None:
        if async_library not in ("asyncio", "trio"):
            raise BadRequest(f'Invalid async_library={async_library!r}: expected "asyncio" or "trio".')
        self.system = names.normalize_nfc(system)
        self.async_library = async_library
        self.selector = selector
        self.incoming_handlers: dict[str, Handler] = {}
        self.outgoing_handlers: dict[str, Handler] = {}
        self._client: Client | None = None
        self._async_client: AsyncClient | None = None

    def incoming(self, message_class: str, *, enabled: bool = True) -> Callable[[F], F]:
        """Return a decorator that registers the handler for `message_class`.

        The message is acknowledged when the handler returns. If it raises `Retry`, the message is redelivered, and any
        other exception gives it the status `error`. With `enabled=False`, messages get the status `no_handler`.
        """
        return self._create_decorator(message_class, outgoing=False, enabled=enabled)

    def outgoing(self, object_type: str, *, enabled: bool = True) -> Callable[[F], F]:
        """Return a decorator that registers the handler for registrations of `object_type`.

        The handler receives the registration, and returns or yields the publications for it.
        """
        return self._create_decorator(object_type, outgoing=True, enabled=enabled)

    def disable(self, name: str) -> None:
        """Disable the handlers for the class or object type `name`. Its messages get the status `no_handler`."""
        name = names.normalize_nfc(name)
        if name not in self.incoming_handlers and name not in self.outgoing_handlers:
            raise BadRequest(
                names.format_unknown_name(
                    "handler", name, [*self.incoming_handlers, *self.outgoing_handlers], f" in {self.system}"
                )
            )
        for handlers in (self.incoming_handlers, self.outgoing_handlers):
            if name in handlers:
                handlers[name].is_enabled = False

    @property
    def is_async(self) -> bool:
        """Whether any handler is async."""
        return any(handler.is_async for handler in (*self.incoming_handlers.values(), *self.outgoing_handlers.values()))

    def attach(self, client: Client | None, async_client: AsyncClient | None = None) -> None:
        """Set the clients that the handlers use. The worker calls it, and so can a test that calls handlers itself."""
        self._client, self._async_client = client, async_client

    @property
    def client(self) -> Client:
        """The client for synchronous handlers, available while the worker runs. Its calls wait if the node is down."""
        if self._client is None:
            raise BadRequest(f"The app {self.system} has a client only while `qmgr work` runs it.")
        return self._client

    @property
    def async_client(self) -> AsyncClient:
        """As `client`, for async handlers."""
        if self._async_client is None:
            raise BadRequest(f"The app {self.system} has an async client only while `qmgr work` runs async handlers.")
        return self._async_client

    def local_id(self, kind: str, external: str) -> str | None:
        """Return the id that this system has mapped to the id `external` of an object of `kind`, or None."""
        return self.client.local_id(self.system, kind, external)

    def map_id(self, kind: str, external: str, local: str | None) -> None:
        """Durably map the id `external` of an object of `kind` to the id `local`. None removes the mapping."""
        self.client.map_id(self.system, kind, external, local)

    async def local_id_async(self, kind: str, external: str) -> str | None:
        """As `local_id`, for async handlers."""
        return await self.async_client.local_id(self.system, kind, external)

    async def map_id_async(self, kind: str, external: str, local: str | None) -> None:
        """As `map_id`, for async handlers."""
        await self.async_client.map_id(self.system, kind, external, local)

    def _create_decorator(self, name: str, *, outgoing: bool, enabled: bool) -> Callable[[F], F]:
        handlers, direction = (self.outgoing_handlers, "outgoing") if outgoing else (self.incoming_handlers, "incoming")
        if not isinstance(name, str):
            raise BadRequest(f'The decorator needs a message class or object type, as in @app.{direction}("order").')
        name = names.normalize_nfc(name)

        def register_handler(function: F) -> F:
            if name in handlers:
                raise BadRequest(f"The app {self.system} already has an {direction} handler for {name}.")
            candidates = (function, inspect.unwrap(function), type(function).__call__)
            is_async = any(
                inspect.iscoroutinefunction(candidate) or inspect.isasyncgenfunction(candidate)
                for candidate in candidates
            )
            handlers[name] = Handler(function, outgoing, is_async, enabled)
            return function

        return register_handler
