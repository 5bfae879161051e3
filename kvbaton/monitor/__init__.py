"""The routes that show a running cluster: its page, metrics, log and recent requests. None works until it is asked."""

from importlib.resources import files

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ..cluster.service import Records, Service
from ..engine.errors import NotFoundError
from ..server.recorder import record_json
from ..server.responses import JsonResponse
from .metrics import ClusterCollector

_NUM_RECENT = 20
_PAGE_FILES = {
    "/": ("page.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_PAGE_HEADERS = {
    # The page may load its own files and call its own server. No other page may frame it.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def add_monitoring(app: FastAPI) -> None:
    """Add the routes to an app from `create_app`."""
    service: Service = app.state.service
    records: Records = app.state.records
    for path, (name, media_type) in _PAGE_FILES.items():
        _add_page_file(app, path, name, media_type)

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        collector = ClusterCollector(service.info.ready, await service.status(), await service.latencies())
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)

    @app.get("/logs")
    async def logs(after: str = "") -> Response:
        return JsonResponse(await records.read_log(after))

    @app.get("/requests")
    async def recent_requests() -> Response:
        return JsonResponse({"requests": list(map(record_json, await records.recent_requests(_NUM_RECENT)))})

    @app.get("/requests/{request_id:path}")
    async def recent_request(request_id: str) -> Response:
        record = await records.find_request(request_id)
        if record is None:
            raise NotFoundError(f"no request that has lately ended has the id {request_id[:300]!r}")
        return JsonResponse(record_json(record))


def _add_page_file(app: FastAPI, path: str, name: str, media_type: str) -> None:
    content = files(__name__).joinpath(name).read_bytes()

    @app.api_route(path, methods=["GET", "HEAD"], include_in_schema=False)
    async def page() -> Response:
        return Response(content, media_type=media_type, headers=_PAGE_HEADERS)
