"""The HTTP routes. Every error, whichever layer finds it, leaves in the shape of its path's dialect.

Routes that are added later find the `Service`, the `Records` and the `Api` in `app.state`, and are behind
`AccessMiddleware` without asking. FastAPI would publish a handler's docstring in the OpenAPI document, so handlers have
comments instead.
"""

import asyncio
from collections.abc import Sequence
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from ..cluster.service import Records, Service
from ..engine.errors import KvbatonError, NotFoundError, RequestError, TooLargeError, UnavailableError
from ..engine.model.spec import Checkpoint
from .access import AccessMiddleware, require_admin
from .api import Api
from .dialects.dialect import Dialect, Query
from .dialects.messages import COUNT_TOKENS
from .dialects.openai_json import model_json, model_list_json
from .dialects.responses import RESPONSES, responses_dialect
from .dialects.responses_json import deleted_json
from .dialects.responses_store import ResponseStore, StoreReader
from .dialects.table import DIALECTS, error_json_at
from .dialects.tokens import token_queries
from .json_body import Closed, Json, describe_body, parse_object, validate
from .recorder import Recorder
from .responses import GenerationResponse, JsonResponse, QueryResponse, error_response

if TYPE_CHECKING:
    from .tracing import Tracer

_ERROR_OF_STATUS = {404: NotFoundError, 413: TooLargeError}


class RatioBody(Closed):
    ratio: str


def create_app(
    service: Service,
    records: Records,
    checkpoint: Checkpoint,
    tokenizer: Any,
    created: int,
    tracer: "Tracer | None" = None,
) -> FastAPI:
    """`created` is the time that the list of models gives, in seconds since the epoch."""
    # FastAPI's documentation pages load their scripts from other sites, so they are off.
    app = FastAPI(title="kvbaton", version=version("kvbaton"), docs_url=None, redoc_url=None)
    api = Api(service, checkpoint, tokenizer)
    app.state.service = service
    app.state.records = records
    app.state.api = api
    app.state.recorder = Recorder(records, tracer)
    app.add_middleware(AccessMiddleware, service=service)
    _add_cors(app, service.info.config.server.cors_origins)
    for error_type in (KvbatonError, HTTPException, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(error_type, _refuse)

    for dialect in DIALECTS.values():
        if dialect is not RESPONSES:
            _add_dialect_route(app, api, dialect)
    for query in COUNT_TOKENS, *token_queries(tokenizer.backend_tokenizer, checkpoint.spec.vocab_size):
        _add_query_route(app, api, query)
    _add_responses_routes(app, api, ResponseStore(records))
    _add_model_routes(app, service, created)
    _add_cluster_routes(app, service)
    return app


async def read_object(request: Request) -> Json:
    """A request's JSON object, within the limits and parsed off the event loop."""
    api: Api = request.app.state.api
    service: Service = request.app.state.service
    max_depth = service.info.config.limits.json_depth
    raw = await request.body()
    return await api.off_loop(len(raw), lambda: parse_object(raw, max_depth))


def _add_cors(app: FastAPI, origins: Sequence[str]) -> None:
    """Added after `AccessMiddleware`, this runs before it: a preflight has no key, and a refusal needs the headers."""
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id", "Retry-After"],
        )


def _add_dialect_route(app: FastAPI, api: Api, dialect: Dialect) -> None:
    @app.post(dialect.path, name=dialect.name, openapi_extra=describe_body(dialect.body_type))
    async def generate(request: Request) -> Response:
        return GenerationResponse(api, dialect, await request.body())


def _add_query_route(app: FastAPI, api: Api, query: Query) -> None:
    @app.post(query.path, name=query.name, openapi_extra=describe_body(query.body_type))
    async def answer(request: Request) -> Response:
        return QueryResponse(api, query, await request.body())


def _add_responses_routes(app: FastAPI, api: Api, store: ResponseStore) -> None:
    """Over HTTP, responses are stored. The table's own dialect, which jobs use, keeps none."""
    path = RESPONSES.path + "/{response_id}"

    @app.post(RESPONSES.path, name=RESPONSES.name, openapi_extra=describe_body(RESPONSES.body_type))
    async def generate(request: Request) -> Response:
        dialect = responses_dialect(StoreReader(store, asyncio.get_running_loop()))
        return GenerationResponse(api, dialect, await request.body())

    @app.get(path)
    async def stored_response(response_id: str, stream: bool = False) -> Response:
        if stream:
            raise RequestError("kvbaton does not support `stream` for a stored response")
        stored = await store.get(response_id)
        return Response(stored.body, media_type=JsonResponse.media_type)

    @app.delete(path)
    async def delete_response(response_id: str) -> Response:
        await store.delete(response_id)
        return JsonResponse(deleted_json(response_id))


def _add_model_routes(app: FastAPI, service: Service, created: int) -> None:
    served_names = service.info.config.served_names

    def describe_models() -> dict[str, Json]:
        info = service.info
        max_model_len = info.max_model_len if info.ready else None
        described = {name: model_json(name, created, max_model_len) for name in (*served_names, *info.adapters)}
        for name in info.adapters:
            described[name]["parent"] = served_names[0]
        return described

    @app.get("/v1/models")
    async def models() -> Response:
        return JsonResponse(model_list_json(list(describe_models().values())))

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        described = describe_models()
        if name not in described:
            raise NotFoundError(f"the only models served here are {', '.join(map(repr, described))}")
        return JsonResponse(described[name])


def _add_cluster_routes(app: FastAPI, service: Service) -> None:
    admin_only = [Depends(require_admin)]

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        if service.info.ready:
            return JsonResponse({"status": "ok"})
        error = UnavailableError("the cluster is not ready")
        return JsonResponse(error_json_at("/health", error), error.status)  # not raised: a poll should not be logged

    @app.get("/version", name="version")
    async def own_version() -> Response:
        return JsonResponse({"version": app.version})

    @app.get("/status")
    async def status() -> Response:
        return JsonResponse(await service.status())

    @app.post("/ratio", dependencies=admin_only, openapi_extra=describe_body(RatioBody))
    async def ratio(request: Request) -> Response:
        body = validate(await read_object(request), RatioBody)
        await service.apply({"ratio": body.ratio})
        return await status()

    @app.post("/apply", dependencies=admin_only, openapi_extra=describe_body(dict[str, Any]))
    async def apply(request: Request) -> Response:
        await service.apply(await read_object(request))
        return await status()


async def _refuse(request: Request, error: Exception) -> Response:
    response = error_response(request.scope, _as_kvbaton_error(error))
    if isinstance(error, HTTPException) and error.headers:
        response.headers.update(error.headers)
    return response


def _as_kvbaton_error(error: Exception) -> KvbatonError:
    match error:
        case KvbatonError():
            return error
        case HTTPException():
            refusal = _ERROR_OF_STATUS.get(error.status_code, RequestError)(error.detail)
            refusal.status = error.status_code
            return refusal
        case RequestValidationError():
            return RequestError("; ".join(f"{problem['loc'][-1]!r}: {problem['msg']}" for problem in error.errors()))
    assert isinstance(error, ClientDisconnect)
    return RequestError("the client left before its body had arrived")
