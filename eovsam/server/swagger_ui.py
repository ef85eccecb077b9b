"""An OpenAPI page that loads nothing from other hosts."""

from html import escape

from fastapi import FastAPI, Request
from fastapi.docs import OpenAPIURLDep
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles

ASSETS_PATH = "/static-offline-docs"
HTML_TEMPLATE = """<!doctype html>
<html lang="en">
<head>
  <meta charset="utf-8">
  <meta name="viewport" content="width=device-width, initial-scale=1">
  <title>{title} - Swagger UI</title>
  <link rel="icon" href="{assets_url}/favicon.png">
  <link rel="stylesheet" href="{assets_url}/swagger-ui.css">
</head>
<body>
  <div id="swagger-ui" data-url="{openapi_url}"></div>
  <script src="{assets_url}/swagger-ui-bundle.js"></script>
  <script>
    const domNode = document.getElementById("swagger-ui");
    const url = domNode.dataset.url;
    SwaggerUIBundle({{ domNode, url, deepLinking: true, showCommonExtensions: true }});
  </script>
</body>
</html>
"""


def add_swagger_ui(app: FastAPI) -> None:
    """Serve Swagger UI at `/docs`, with the assets that the `fastapi-offline` package ships.

    FastAPI's built-in page loads them from a CDN. `fastapi_offline.FastAPIOffline` is not used
    because it calls deprecated FastAPI functions, which print warnings at each start.

    Args:
        app: An application created with `docs=None`.
    """
    app.mount(ASSETS_PATH, StaticFiles(packages=[("fastapi_offline", "static")]))

    @app.get("/docs", include_in_schema=False)
    async def get_swagger_ui(request: Request, openapi_url: OpenAPIURLDep) -> HTMLResponse:
        assets_url = request.scope.get("root_path", "") + ASSETS_PATH
        html = HTML_TEMPLATE.format(
            title=escape(app.title), assets_url=escape(assets_url), openapi_url=escape(openapi_url)
        )
        return HTMLResponse(html)
