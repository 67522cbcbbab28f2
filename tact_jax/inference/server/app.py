"""The HTTP routes, with authentication, size limits and error responses."""

import asyncio
import ipaddress
import secrets
from collections.abc import AsyncIterator
from typing import Annotated

import fastapi
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tact_jax.inference.server import protocol
from tact_jax.inference.server.errors import ApiError
from tact_jax.inference.server.service import CompletionService, Generation
from tact_jax.inference.server.session import Session

MAX_BODY_BYTES = 4 * 2**20


def create_app(service: CompletionService) -> fastapi.FastAPI:
    """Returns the ASGI application. It responds only while `service.engine.run_thread` is active."""
    app = fastapi.FastAPI(openapi_url=None)
    app.state.service = service
    app.include_router(_router)
    app.add_api_route("/health", _check_health)
    for error_type in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(error_type, _handle_error)
    return app


async def _get_service(request: fastapi.Request) -> CompletionService:
    service: CompletionService = request.app.state.service
    return service


ServiceDependency = Annotated[CompletionService, fastapi.Depends(_get_service)]


async def _check_authorization(request: fastapi.Request, service: ServiceDependency) -> None:
    if service.config.api_key is not None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        is_valid = secrets.compare_digest(key.strip().encode(), service.config.api_key.encode())
        if scheme.lower() != "bearer" or not is_valid:
            raise ApiError("The API key is missing or incorrect.", status=401, code="invalid_api_key")
    elif not _is_loopback_name(request.url.hostname):
        # A web page could otherwise reach this server through a DNS name that it points at the loopback address.
        message = "Without an API key, the Host header must be localhost or a loopback address. Set --api_key_env."
        raise ApiError(message, status=403)


def _is_loopback_name(hostname: str | None) -> bool:
    try:
        return hostname == "localhost" or ipaddress.ip_address(hostname or "").is_loopback
    except ValueError:
        return False


async def _open_session(service: ServiceDependency) -> AsyncIterator[Session]:
    """FastAPI exits the session after the response has been sent, or has failed."""
    with service.create_session() as session:
        session.acquire_slots(1)
        yield session


SessionDependency = Annotated[Session, fastapi.Depends(_open_session)]
_router = fastapi.APIRouter(dependencies=[fastapi.Depends(_check_authorization)])


async def _check_health(service: ServiceDependency) -> JSONResponse:
    if service.engine.failure is not None:
        raise ApiError("The engine failed, and the server is shutting down.", status=503)
    return JSONResponse({"status": "ok", "requests": service.limiter.used_count})


@_router.get("/v1/models")
async def _list_models(service: ServiceDependency) -> JSONResponse:
    return JSONResponse({"object": "list", "data": [service.describe_model()]})


@_router.get("/v1/models/{name:path}")
async def _get_model(name: str, service: ServiceDependency) -> JSONResponse:
    service.require_model(name)
    return JSONResponse(service.describe_model())


@_router.post("/v1/chat/completions")
async def _create_chat_completion(
    request: fastapi.Request, service: ServiceDependency, session: SessionDependency
) -> fastapi.Response:
    body = await _read_body(request, protocol.ChatCompletionRequest, service, session)
    return await _send_generation(await service.start_chat_completion(body, session), body.stream)


@_router.post("/v1/completions")
async def _create_completion(
    request: fastapi.Request, service: ServiceDependency, session: SessionDependency
) -> fastapi.Response:
    body = await _read_body(request, protocol.CompletionRequest, service, session)
    return await _send_generation(await service.start_completion(body, session), body.stream)


@_router.post("/tokenize")
async def _tokenize_prompt(
    request: fastapi.Request, service: ServiceDependency, session: SessionDependency
) -> JSONResponse:
    body = await _read_body(request, protocol.TokenizeRequest, service, session)
    return JSONResponse(await asyncio.to_thread(service.tokenize_prompt, body))


@_router.post("/detokenize")
async def _decode_tokens(
    request: fastapi.Request, service: ServiceDependency, session: SessionDependency
) -> JSONResponse:
    body = await _read_body(request, protocol.DetokenizeRequest, service, session)
    return JSONResponse(await asyncio.to_thread(service.decode_tokens, body))


async def _read_body[Body: protocol.ModelRequest](
    request: fastapi.Request, body_type: type[Body], service: CompletionService, session: Session
) -> Body:
    """Returns the validated body. From then on, a disconnect of the client ends the session's waits."""
    # A browser sends other content types to any origin, without a CORS preflight request.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError("The Content-Type header must be application/json.", status=415)
    # Starlette's `max_body_size` responds in plain text, and OpenAI clients expect JSON.
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > MAX_BODY_BYTES:
            raise ApiError(f"The request body exceeds {MAX_BODY_BYTES} bytes.", status=413, code="request_too_large")
    body = body_type.parse_body(bytes(content))
    service.require_model(body.model)
    session.callback(asyncio.create_task(_wait_for_disconnect(request, session)).cancel)
    return body


async def _wait_for_disconnect(request: fastapi.Request, session: Session) -> None:
    await request.receive()  # After the body, the only ASGI message is http.disconnect.
    session.handle_disconnect()


async def _send_generation(generation: Generation, stream: bool) -> fastapi.Response:
    formatter, deltas = generation
    if stream:
        events = formatter.stream_events(deltas)
        return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
    return JSONResponse(await formatter.build_response(deltas))


async def _handle_error(request: fastapi.Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        error = ApiError(f"{error.detail}: {request.method} {request.url.path:.200}", status=error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = ApiError("The client disconnected.", status=499)
    elif not isinstance(error, ApiError):  # Starlette raises it again, and uvicorn logs its traceback.
        error = ApiError("Internal server error.", status=500)
    headers = {"Retry-After": "1"} if error.status == 429 else None
    return JSONResponse(error.to_json(), error.status, headers)
