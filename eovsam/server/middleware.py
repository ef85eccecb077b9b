"""ASGI middleware for access control, upload timeouts, the request queue, and memory errors."""

import asyncio
import gc
import logging
import secrets
from collections.abc import Callable
from threading import Event
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from eovsam.server.memory import is_out_of_memory
from eovsam.server.sockets import is_loopback
from eovsam.utils.cancellation import cancellation_event

logger = logging.getLogger(__name__)
API_PATH_PREFIX = "/api/"  # the routes that expose user data
UPLOAD_TIMEOUT_SECONDS = 30  # for the whole body, plus the time that its size takes at this rate:
MIN_UPLOAD_BYTES_PER_SECOND = 100_000
UPLOADS_PER_QUEUE_SLOT = 8  # bounds the temporary files of unfinished uploads
QUEUE_FULL_MESSAGE = "The model is busy, and its queue is full. Try again in a moment."
RETRY_HEADERS = {"Retry-After": "1"}
SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def _build_rejection(
    status_code: int, message: str, headers: dict[str, str] | None = None
) -> Response:
    return JSONResponse({"detail": message}, status_code, headers)


def _parse_hostname(host_header: str) -> str:
    try:
        return urlsplit(f"//{host_header}").hostname or ""
    except ValueError:
        return ""


def _check_same_origin(headers: Headers, is_api_request: bool) -> Response | None:
    """Return a 403 response for DNS rebinding or a cross-site browser request, else None."""
    host, origin = headers.get("host", ""), headers.get("origin")
    if not is_loopback(_parse_hostname(host)):
        message = (
            f"The Host header must be a loopback address, got {host!r:.60}. "
            "Use 127.0.0.1, or start the service with --token."
        )
        return _build_rejection(403, message)
    is_cross_origin = origin is not None and origin.partition("://")[2] != host
    is_from_other_site = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if is_cross_origin or (is_api_request and is_from_other_site):
        return _build_rejection(403, "Cross-origin requests are not allowed.")
    return None


class AccessControlMiddleware:
    """Authorize each request, and add `SECURITY_HEADERS` to each response.

    Args:
        app: The wrapped application.
        token: Bearer token that API requests must send. If None, only same-origin requests to a
            loopback host name are accepted.
    """

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self.app, self.token = app, token

    def _check_access(self, scope: Scope) -> Response | None:
        """Return the response that rejects the request, or None if it is authorized."""
        headers = Headers(scope=scope)
        is_api_request = scope["path"].startswith(API_PATH_PREFIX)
        if not self.token:
            return _check_same_origin(headers, is_api_request)
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        is_token_valid = secrets.compare_digest(credentials.encode(), self.token.encode())
        if is_api_request and not (is_token_valid and scheme.lower() == "bearer"):
            message = "The token is missing or invalid. Send it as `Authorization: Bearer TOKEN`."
            return _build_rejection(401, message, {"WWW-Authenticate": "Bearer"})
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(SECURITY_HEADERS)
            await send(message)

        rejection = self._check_access(scope) if scope["type"] == "http" else None
        await (rejection or self.app)(scope, receive, send_with_headers)


class UploadTimeoutMiddleware:
    """Respond with status 408 if a request body misses its deadline.

    Args:
        app: The wrapped application.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        deadline = asyncio.get_running_loop().time() + UPLOAD_TIMEOUT_SECONDS
        is_uploading = scope["type"] == "http"

        async def receive_before_deadline() -> Message:
            nonlocal deadline, is_uploading
            try:
                async with asyncio.timeout_at(deadline if is_uploading else None):
                    message = await receive()
            except TimeoutError as error:
                detail = (
                    f"The upload is too slow. It may take {UPLOAD_TIMEOUT_SECONDS} seconds, plus "
                    f"one second for each {MIN_UPLOAD_BYTES_PER_SECOND:,} bytes received."
                )
                raise HTTPException(408, detail, {"Connection": "close"}) from error
            deadline += len(message.get("body", b"")) / MIN_UPLOAD_BYTES_PER_SECOND
            is_uploading = message.get("more_body", False)
            return message

        await self.app(scope, receive_before_deadline, send)


class RequestQueueMiddleware:
    """Limit the number of queued requests (status 503), and cancel those whose client disconnects.

    A request takes a queue slot only once its body is complete, so slow uploads block no one.

    Args:
        app: The wrapped application.
        max_requests: Maximum number of requests that are running or waiting for the model.
        path_prefixes: Only paths with one of these prefixes are queued.
    """

    def __init__(self, app: ASGIApp, max_requests: int, path_prefixes: tuple[str, ...]) -> None:
        self.app, self.path_prefixes = app, path_prefixes
        self.free_slot_count = max_requests
        self.free_connection_count = max_requests * UPLOADS_PER_QUEUE_SLOT

    async def _run_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        disconnect_event = Event()
        disconnect_task: asyncio.Task[Message] | None = None

        async def wait_for_disconnect() -> Message:
            message = await receive()  # the only message that can follow a complete body
            disconnect_event.set()
            return message

        async def receive_and_enqueue() -> Message:
            nonlocal disconnect_task
            if disconnect_task:
                return await asyncio.shield(disconnect_task)
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                if not self.free_slot_count:
                    raise HTTPException(503, QUEUE_FULL_MESSAGE, RETRY_HEADERS)
                self.free_slot_count -= 1
                disconnect_task = asyncio.create_task(wait_for_disconnect())
            return message

        self.free_connection_count -= 1
        try:
            with cancellation_event.set(disconnect_event):
                await self.app(scope, receive_and_enqueue, send)
        finally:
            self.free_connection_count += 1
            if disconnect_task:
                self.free_slot_count += 1
                disconnect_task.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not scope.get("path", "").startswith(self.path_prefixes):
            await self.app(scope, receive, send)
        elif self.free_slot_count and self.free_connection_count:
            await self._run_request(scope, receive, send)
        else:
            await _build_rejection(503, QUEUE_FULL_MESSAGE, RETRY_HEADERS)(scope, receive, send)


class OutOfMemoryMiddleware:
    """Respond with status 507 if a request runs out of memory.

    Args:
        app: The wrapped application.
        release_memory: Called before responding, so that the next request can succeed.
    """

    def __init__(self, app: ASGIApp, release_memory: Callable[[], None]) -> None:
        self.app, self.release_memory = app, release_memory

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            return await self.app(scope, receive, send)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        self.release_memory()
        gc.collect()  # the traceback's frames form reference cycles that hold the request's images
        logger.error("A request to %s ran out of memory.", scope["path"])
        message = "The server ran out of memory. Use a smaller image or fewer classes."
        await _build_rejection(507, message)(scope, receive, send)
