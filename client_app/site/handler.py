"""A real site's way with every message: check it, let the ClientApp answer, and log what left."""

import logging
from pathlib import Path
from typing import Any

from flwr.app import Context, Error, Message

from client_app.app import app
from client_app.joined_run import forget_runs
from client_app.node import Node
from client_app.policy import RefusedError, kept_here
from client_app.site import audit
from client_app.site.pins import Pin
from client_app.site.request import Request, Session
from client_app.site.rules import enforce
from client_app.site.site_config import SiteConfig
from conf.errors import BadInputError, RunFailedError, UndriftError, plain_memory_errors
from conf.schema import Config, Form, schema_of, with_path
from conf.validation import printable, who
from strategies.queries.answers import SUPPORT
from strategies.transport import keys
from strategies.transport.protocol import Join, Proposal, Refusal, own_code
from strategies.transport.versions import refuse_other_code, refuse_other_protocol
from strategies.transport.wire import record_bytes
from task.loading.data import loading_once

log = logging.getLogger("undrift")

MOST_SESSIONS = 2
MOST_REASON = 500
_SENT = {
    "hello": "names and row counts",
    "join": "nothing",
    "close": "nothing",
    "masking": "masking keys",
}


class Site:
    def __init__(self, folder: Path) -> None:
        self._folder, self._sessions = folder.resolve(), dict[int, Session]()
        config = SiteConfig.read(self._folder)
        self.name = who(config.client, config.name or "")

    def handle(self, message: Message) -> Message:
        entry: dict[str, Any] = {"asked": "unknown"}
        try:
            with plain_memory_errors():
                reply = self._answer(message, entry)
        except Exception as error:  # the server, and a user's code, may cause anything
            reply = Message(self._error_for(error, entry), reply_to=message)
        if reply.has_error():
            text = reply.error.reason or ""
            entry |= {"sent": "an error", "bytes": len(text.encode()), "error": text}
        else:
            entry["bytes"] = record_bytes(reply.content)
        try:
            audit.record(self._folder, entry)
        except OSError as error:
            fault = RunFailedError(f"it cannot write its audit log ({error.strerror})")
            return Message(self._error_for(fault, entry), reply_to=message)
        return reply

    def _answer(self, message: Message, entry: dict[str, Any]) -> Message:
        own = self._own_settings()
        run, session = message.metadata.run_id, self._session(message.metadata.run_id)
        node_config = own.node_config(self._folder)
        context = Context(run, message.metadata.dst_node_id, node_config, session.state, {})
        # First, since another release may send other settings.
        for name, check in (("Hello", refuse_other_code), ("Join", refuse_other_protocol)):
            if name in message.content.config_records:
                entry["asked"] = name.lower()
                check(message.content.config_records[name])
        request = Request(message, session, Node.of(context), own.policy, self._folder)
        entry |= _described(request)
        if not request.is_expected:
            return Message(Error(int(Refusal.NOT_JOINED), "it has restarted"), reply_to=message)
        with loading_once(session.data):
            enforce(own.policy, request)
            if request.kind == "query":
                entry |= _query_described(request)
            if isinstance(note := request.note, Proposal):
                if note.own_code != own_code(note.config):
                    raise BadInputError("its copy of your own modules differs from the server's")
                local = note.model_copy(update={"config": _localised(note.config, request.node)})
                message.content.config_records[type(note).__name__]["json"] = (
                    local.model_dump_json()
                )
            request.masking.unsigned(message.content)
            reply = app(message, context)
        if reply.has_content():
            request.masking.sign(reply.content, self._folder)
            self._remember(request, session)
        return reply

    def _own_settings(self) -> SiteConfig:
        """Read them for each message, so that an edit holds at once."""
        try:
            return SiteConfig.read(self._folder)
        except BadInputError as error:
            raise kept_here(error, "its node.toml has a fault; its log says which") from None

    def _session(self, run: int) -> Session:
        """A new one reads the data again, so a run always gets the file as it now is."""
        self._sessions[run] = self._sessions.pop(run, Session())
        while len(self._sessions) > MOST_SESSIONS:
            del self._sessions[next(iter(self._sessions))]
        return self._sessions[run]

    def _remember(self, request: Request, session: Session) -> None:
        if request.kind == "hello":  # a study begins each of its runs so
            if session.join:
                session.left = request.home / session.join.run_id
            session.leave()
        elif isinstance(request.note, Join):
            if session.left and session.left != request.home:
                Pin.forget_unused(session.left)
            session.left = None
            earlier = Pin.read(request.home)
            if not (request.note.survey or (earlier and earlier.has_trained)):
                request.pin.write(request.home)
            if not session.join:
                log.info("Joined the run %s", request.run_id)
            session.join = request.note
        elif request.kind == "update" and (pin := Pin.read(request.home)) and not pin.has_trained:
            pin.model_copy(update={"has_trained": True}).write(request.home)
        elif request.kind == "close":
            if (model := request.home / "model").exists():
                log.info("The run has ended. Its model is in %s", model)
            session.leave()
            forget_runs()

    def rest(self) -> None:
        """Free the data that were kept for a study's next run or query, which has not come."""
        for session in self._sessions.values():
            if not session.join or session.join.survey:
                session.data = {}

    def _error_for(self, error: Exception, entry: dict[str, Any]) -> Error:
        if isinstance(error, RefusedError):
            entry["rule"] = error.rule
        if isinstance(error, UndriftError):
            log.error(printable(error.with_notes()))
            code, reason = Refusal.BAD_INPUT, str(error)[:MOST_REASON]
        else:  # whose text may hold anything, so it stays here
            log.error("A message could not be answered", exc_info=error)
            code, reason = Refusal.FAILED, f"it met a {type(error).__name__}; its log says more"
        return Error(int(code), printable(f"{self.name}: {reason}"))


def _described(request: Request) -> dict[str, Any]:
    sent = _SENT.get(request.kind, request.kind)
    if request.masking.stage and request.kind != "masking":
        sent += ", masked"
    if request.kind == "hello" and (
        request.config.egress.names is Form.MASKED or schema_of(request.config.task)
    ):
        sent = "columns and row counts"
    if request.kind in ("join", "close") and request.is_expected:
        sent = "its counts of noisy releases" if request.config.egress.has_ledger else sent
    entry: dict[str, Any] = {"asked": request.kind, "sent": sent}
    if request.run_id:
        entry["run"] = request.run_id
    if isinstance(number := request.orders.get(keys.ROUND), int):
        entry["round"] = number
    if request.kind == "query":
        entry["query"] = str(request.orders[keys.QUERY])[:MOST_REASON]
    if isinstance(request.note, Proposal):
        entry["settings"] = request.config.model_dump(mode="json")
    return entry


def _query_described(request: Request) -> dict[str, Any]:
    query = request.query
    sent = query.describe()[:MOST_REASON] if query.kind == "query" else query.kind
    if SUPPORT in request.orders:
        sent = f"the support of {sent}"
    if request.masking.stage:
        sent += ", masked"
    return {"asked": query.kind, "sent": sent}


def _localised(config: Config, node: Node) -> Config:
    """Return the settings without any path of the server's, so that nothing here can follow one."""
    strategy = {k: None if k == "server_data" else v for k, v in config.strategy.items()}
    changes: dict[str, Any] = {"task": with_path(config.task, None), "strategy": strategy}
    changes |= {"out": None, "resume": None, "init": config.init and "init"}
    return node.with_own_paths(config.model_copy(update=changes))
