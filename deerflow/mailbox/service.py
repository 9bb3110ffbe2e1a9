"""What can be done with mail. Every method is one transaction."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from deerflow.config.mailbox import MailboxConfig
from deerflow.errors import ConflictError, NotFoundError
from deerflow.mailbox import mail, routes
from deerflow.mailbox.limits import check_body, check_key
from deerflow.mailbox.mail import Letter, Mail, State
from deerflow.mailbox.routes import Route
from deerflow.mailbox.sending import HopLimitError, Outgoing, Receipt, Sending
from deerflow.persistence.thread_keys import ThreadKey, require_thread
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.auth.users import User, without_secrets
from deerflow.runtime.runs.store.sql import SqlRunStore
from deerflow.runtime.worker.context import emitted_event


@dataclass(frozen=True, slots=True)
class Inbox:
    letters: list[Letter]
    #: How many messages wait, on this page or not.
    pending: int


@dataclass(frozen=True, slots=True)
class Mailbox:
    store: SqlRunStore
    limits: MailboxConfig

    async def pair(
        self, thread_ids: Sequence[str], labels: Sequence[str | None], user: User | None
    ) -> list[Route]:
        owner = without_secrets(user) if user else None
        return await self.store.database.awrite(lambda t: routes.pair(t, thread_ids, labels, owner))

    async def route(self, route_id: str) -> Route:
        if route := await self.store.database.alookup(lambda t: routes.find(t, route_id)):
            return route
        raise NotFoundError("Route", route_id)

    async def routes_of(self, thread_id: str, *, both_ways: bool = False) -> list[Route]:
        def work(transaction: Transaction) -> list[Route]:
            arriving = routes.arriving(transaction, thread_id) if both_ways else []
            return routes.leaving(transaction, thread_id) + arriving

        return await self.store.database.aread(work)

    async def revoke(self, route: Route) -> None:
        """Close a route, and cancel what waits on it."""

        def work(transaction: Transaction) -> None:
            sender, recipient = routes.lock_ends(transaction, route)
            routes.close(transaction, route)
            waiting = mail.waiting(transaction, recipient)
            if doomed := [each for each in waiting if each.route_id == route.route_id]:
                self._cancel(transaction, sender, recipient, doomed, "revoked")

        await self.store.database.awrite(work)

    async def send(self, sender_id: str, outgoing: Outgoing, holder: str | None = None) -> Receipt:
        """With `holder`, it is sent only while that attempt of a run holds the sender."""
        check_body(outgoing.body)
        check_key(outgoing.key)
        outcome = await self.store.database.awrite(
            lambda t: Sending(self.store, self.limits, t, sender_id, outgoing).accept(holder)
        )
        if isinstance(outcome, HopLimitError):
            raise outcome
        return outcome

    async def cancel(self, sender_id: str, message_id: str) -> Receipt:
        def work(transaction: Transaction) -> Receipt:
            found = mail.find(transaction, message_id)
            route = found and routes.find(transaction, found.route_id)
            if not route or route.source_id != sender_id:
                raise NotFoundError("Message", message_id)
            sender, recipient = routes.lock_ends(transaction, route)
            found = mail.find(transaction, message_id)  # a wake may have had the lock first
            assert found
            if found.state == "delivered":
                raise ConflictError(f"Message {message_id} has been delivered, so it is too late")
            is_repeat = found.state == "cancelled"
            if not is_repeat:
                self._cancel(transaction, sender, recipient, [found], "sender")
            return Receipt(found, is_repeat)

        return await self.store.database.awrite(work)

    async def inbox(
        self, thread_id: str, states: Sequence[State], limit: int, before: int | None = None
    ) -> Inbox:
        database = self.store.database

        def work(transaction: Transaction) -> Inbox:
            thread = require_thread(transaction, thread_id)
            found = mail.page(transaction, thread, states, limit, before)
            letters = [mail.opened(database, transaction, thread, each) for each in found]
            return Inbox(letters, mail.backlog(transaction, thread)[0])

        return await database.aread(work)

    def _cancel(
        self,
        transaction: Transaction,
        sender: ThreadKey,
        recipient: ThreadKey,
        doomed: list[Mail],
        reason: str,
    ) -> None:
        mail.update(transaction, recipient, doomed, state="cancelled", record=None)
        if not mail.backlog(transaction, recipient)[0]:
            recipient.set_mail_due(transaction, None)
        facts: list[dict[str, Any]] = [each.heading() | {"reason": reason} for each in doomed]
        for thread in (sender, recipient):
            events = [emitted_event("mailbox.cancelled", each) for each in facts]
            self.store.events.append(transaction, thread, events)
