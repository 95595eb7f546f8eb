"""POST /click."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct
from starlette.types import Receive, Scope

from app.events.documents import DECODING_FAULTS, check_features, check_size, error_fields, read_json, read_struct
from app.events.fields import Features, encode_features, is_missing, read_rate, read_scope, require_id
from app.events.limits import MAX_EVENTS
from app.events.model import Click
from app.events.times import parse_time, refuse_future
from app.http.errors import to_ascii_json
from app.http.wire import paced, read_body
from app.http.worker import Worker
from learner.errors import InvalidInput, Unreadable


class SentClick(Struct, forbid_unknown_fields=True, gc=False):
    """`click_id` and `features` are required, and in a list so is `clicked_at`."""

    click_id: str | int | float | None = None
    features: Features | None = None
    clicked_at: str | int | float | None = None
    predicted_cvr: float | None = None
    baseline_cvr: float | None = None
    sample_rate: float | None = None


SentClicks = SentClick | Annotated[list[SentClick], Meta(max_length=MAX_EVENTS)]
Read = tuple[list[Click], list[dict[str, Any]]]
_decode = msgspec.json.Decoder(SentClick | Annotated[list[Raw], Meta(max_length=MAX_EVENTS)]).decode
_decode_click = msgspec.json.Decoder(SentClick).decode


async def take_clicks(worker: Worker, scope: Scope, receive: Receive) -> bytes:
    worker.api_token.require(scope["headers"])
    body = await read_body(scope, receive)
    try:
        clicks, rejected = await read_clicks(body, time.time())
    except InvalidInput:
        worker.telemetry.count_events("click", rejected=1)
        raise
    accepted = sum(await worker.writer.add_clicks(clicks))
    duplicates = len(clicks) - accepted
    worker.telemetry.count_events("click", accepted=accepted, duplicate=duplicates, rejected=len(rejected))
    return b'{"accepted":%d,"duplicates":%d,"rejected":%b}' % (accepted, duplicates, to_ascii_json(rejected))


async def read_clicks(body: bytes, now: float) -> Read:
    """The good clicks of a body, and what is wrong with the others. A single bad click raises."""
    with suppress(*DECODING_FAULTS):
        if isinstance(sent := _decode(body), list):  # one at a time, each is still in the cache when it is read
            return await _read_each(map(_decode_click, sent), _read_click, now)
        return [_read_click(sent, now, True)], []
    if not isinstance(sent := read_json(body), list):
        return [_read_unchecked_click(sent, now, True)], []
    check_size(sent, MAX_EVENTS, "clicks", "body")
    return await _read_each(sent, _read_unchecked_click, now)


async def _read_each(sent: Iterable[Any], read: Callable[[Any, float, bool], Click], now: float) -> Read:
    clicks, rejected = [], []
    async for index, item in paced(enumerate(sent)):
        try:
            clicks.append(read(item, now, False))
        except InvalidInput as error:
            fields = error_fields(error)
            rejected.append({"index": index, **fields, "reason": fields["message"]})
    return clicks, rejected


def _read_unchecked_click(given: Any, now: float, alone: bool) -> Click:
    if not isinstance(given, dict):
        raise Unreadable("a click must be a JSON object", field="body" if alone else None)
    sent = read_struct(SentClick, given)
    if sent.features is not None:
        check_features(sent.features, "features")
    return _read_click(sent, now, alone)


def _read_click(sent: SentClick, now: float, alone: bool) -> Click:
    click_id = require_id(sent.click_id)
    if sent.features is None:
        raise InvalidInput("is missing", field="features", code="missing")
    if not is_missing(sent.clicked_at):
        clicked_at, _ = parse_time(sent.clicked_at, field="clicked_at")
        refuse_future(clicked_at, now, "clicked_at")
    elif alone:
        clicked_at = now
    else:
        raise InvalidInput(
            "is required in a list, which may have waited to be sent", field="clicked_at", code="missing"
        )
    click = Click(click_id, clicked_at, encode_features(sent.features), *read_scope(sent.features))
    for name in ("predicted_cvr", "baseline_cvr", "sample_rate"):
        if (rate := getattr(sent, name)) is not None:
            setattr(click, name, read_rate(rate, name))
    return click
