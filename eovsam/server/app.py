"""The FastAPI application that `eovsam serve` and `eovsam app` share, and its server."""

import socket
import warnings
from contextlib import suppress
from pathlib import Path

import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from PIL import Image

from eovsam import __version__
from eovsam.checkpoint.concept_bank.bank import ConceptBank
from eovsam.errors import EovsamError, InputError
from eovsam.server.image_sources import NotFoundError, replace_surrogates
from eovsam.server.middleware import (
    AccessControlMiddleware,
    OutOfMemoryMiddleware,
    RequestQueueMiddleware,
    UploadTimeoutMiddleware,
)
from eovsam.server.model_executor import ModelExecutor
from eovsam.server.routes import build_api_router
from eovsam.server.swagger_ui import add_swagger_ui
from eovsam.structures.vocabulary import Vocabulary

MODEL_PATH_PREFIXES = ("/api/segment", "/api/select", "/api/page/model/")
# glibc returns freed blocks of over 32 MiB to the system. Smaller ones, such as Pillow's default of
# 16 MiB, stay in each request thread's arena, so large images would accumulate there.
PILLOW_BLOCK_BYTES = 64 * 2**20


async def _build_error_response(_: Request, error: Exception) -> JSONResponse:
    """Map `error` to a status code and a JSON body whose `detail` is a single string."""
    match error:
        case RequestValidationError():
            first_error = error.errors()[0]
            field_name = ".".join(map(str, first_error["loc"][1:]))
            status_code, message = 422, f"{field_name}: {first_error['msg']}"
        case NotFoundError():
            status_code, message = 404, str(error)
        case InputError():
            status_code, message = 400, str(error)
        case _:
            status_code, message = 500, str(error)
    return JSONResponse({"detail": replace_surrogates(message)}, status_code)


def build_app(
    executor: ModelExecutor,
    *,
    token: str | None = None,
    image_directory: Path | None = None,
    default_classes: Vocabulary | ConceptBank | None = None,
    max_upload_mb: int = 64,
    max_queue_size: int = 32,
) -> FastAPI:
    """Build the application that serves `/api/*` and the OpenAPI page.

    Args:
        executor: Runs the model.
        token: Bearer token that API requests must send. If None, only same-origin requests to a
            loopback host name are accepted.
        image_directory: Root of the `path` form field. If None, `path` is rejected.
        default_classes: Classes for requests without a `classes` field.
        max_upload_mb: Maximum size of a request body, in MiB.
        max_queue_size: Maximum number of concurrent model requests. Further ones get status 503.

    Returns:
        The ASGI application.
    """
    app = FastAPI(
        title="eovsam",
        summary="Name any classes; get their masks.",
        version=__version__,
        docs=None,
        max_body_size=max_upload_mb * 2**20,
        form_limits={"max_files": 1},
    )
    add_swagger_ui(app)
    # `AccessControlMiddleware` checks the token. This only adds its field to the OpenAPI page.
    security = [Depends(HTTPBearer(auto_error=False))] if token else []
    resolved_directory = image_directory.resolve() if image_directory else None
    router = build_api_router(executor, resolved_directory, default_classes)
    app.include_router(router, dependencies=security)
    app.add_exception_handler(EovsamError, _build_error_response)
    app.add_exception_handler(RequestValidationError, _build_error_response)
    app.add_middleware(OutOfMemoryMiddleware, executor.image_cache.clear)
    app.add_middleware(RequestQueueMiddleware, max_queue_size, MODEL_PATH_PREFIXES)
    app.add_middleware(UploadTimeoutMiddleware)
    app.add_middleware(AccessControlMiddleware, token)
    return app


def build_server(app: FastAPI) -> uvicorn.Server:
    """Configure a Uvicorn server without starting it.

    Args:
        app: The application to serve.

    Returns:
        A server that logs only warnings and errors.
    """
    config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=10)
    return uvicorn.Server(config)


def run_server(app: FastAPI, listener: socket.socket) -> None:
    """Serve requests until Ctrl-C or SIGTERM.

    Args:
        app: The application to serve.
        listener: A listening TCP socket.
    """
    Image.core.set_block_size(PILLOW_BLOCK_BYTES)
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # `MAX_PIXELS` is the limit
    with suppress(KeyboardInterrupt):
        build_server(app).run([listener])
