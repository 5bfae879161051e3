"""The routes that show a running cluster: the page at `/`, `/metrics` and `/logs`. None does any work until asked."""

import base64
import hashlib
import re
from importlib.resources import files

from fastapi import FastAPI, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ..cluster.service import Records, Service
from ..server.responses import JsonResponse
from .metrics import ClusterCollector


def add_monitoring(app: FastAPI) -> None:
    """Add the routes to an app from `create_app`."""
    service: Service = app.state.service
    records: Records = app.state.records
    html = files(__name__).joinpath("page.html").read_text(encoding="utf-8")
    headers = {"Content-Security-Policy": _security_policy(html), "X-Content-Type-Options": "nosniff"}

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def page() -> Response:
        return HTMLResponse(html, headers=headers)

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        collector = ClusterCollector(service.info.ready, await service.status(), await service.latencies())
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)

    @app.get("/logs")
    async def logs(after: str = "") -> Response:
        return JsonResponse(await records.read_log(after))


def _security_policy(html: str) -> str:
    """Lets the page run its own script and style and call its own server. No other page may frame it."""

    def hash_of(tag: str) -> str:
        [content] = re.findall(f"<{tag}>(.*?)</{tag}>", html, re.DOTALL)
        digest = hashlib.sha256(content.encode()).digest()
        return f"'sha256-{base64.b64encode(digest).decode()}'"

    return (
        f"default-src 'none'; script-src {hash_of('script')}; style-src {hash_of('style')}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
