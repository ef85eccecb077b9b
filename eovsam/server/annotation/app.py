"""The application of `eovsam app`: the public API, the annotation page and its private routes."""

import mimetypes
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException
from fastapi.responses import StreamingResponse

from eovsam.server.annotation.exporter import ProjectExporter
from eovsam.server.annotation.image_repository import ImageRepository
from eovsam.server.annotation.image_routes import build_image_router
from eovsam.server.annotation.model_routes import build_model_router
from eovsam.server.annotation.project_routes import ImageChangeLog, build_project_router
from eovsam.server.annotation.store import AnnotationStore
from eovsam.server.annotation.suggestions import ObjectSuggester
from eovsam.server.app import build_app
from eovsam.server.model_executor import ModelExecutor

STATIC_DIRECTORY = Path(__file__).parent / "static"
MAX_UPLOAD_MB = 500


def build_annotation_app(
    executor: ModelExecutor,
    repository: ImageRepository,
    store: AnnotationStore,
    token: str | None = None,
) -> FastAPI:
    """Build the application that serves the annotation page.

    Args:
        executor: Runs the model.
        repository: The images to annotate.
        store: Persists the classes and annotations.
        token: Bearer token that API requests must send; see `build_app`.

    Returns:
        The application of `build_app`, extended with `/`, `/api/page/*` and `/downloads/*`.
    """
    suggester = ObjectSuggester(executor, store, repository.directory)
    exporter, change_log = ProjectExporter(suggester), ImageChangeLog()

    @asynccontextmanager
    async def close_exporter_on_shutdown(_: FastAPI) -> AsyncGenerator[None]:
        yield
        exporter.close()

    async def check_project_id(x_project: Annotated[str, Header()] = "") -> None:
        """Stop a stale browser tab from writing to another project that now uses the same port."""
        if x_project not in ("", store.project_id):
            raise HTTPException(412, "This address now shows another folder. Reload the page.")

    router = APIRouter(
        prefix="/api/page",
        dependencies=[Depends(check_project_id)],
        lifespan=close_exporter_on_shutdown,
        include_in_schema=False,
    )
    router.include_router(build_project_router(repository, suggester, exporter, change_log))
    router.include_router(build_image_router(repository, store, executor, change_log))
    router.include_router(build_model_router(repository, suggester))
    app = build_app(executor, token=token, max_upload_mb=MAX_UPLOAD_MB)
    app.include_router(router)

    @app.get("/downloads/{job_id}", include_in_schema=False)
    def download_export(job_id: str) -> StreamingResponse:
        archive = exporter.get_archive(job := exporter.get_job(job_id))
        headers = {
            "Content-Disposition": f'attachment; filename="{job.format}.zip"',
            "Content-Length": str(archive.byte_count),
        }
        return StreamingResponse(
            archive.read_chunks(), headers=headers, media_type="application/zip"
        )

    mimetypes.add_type("text/javascript", ".js")  # the Windows registry may map it to another type
    app.frontend("/", directory=STATIC_DIRECTORY, fallback=None)
    return app
