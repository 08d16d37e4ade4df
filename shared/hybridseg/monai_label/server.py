"""MONAI Label's web application, with hybridseg's errors, origin check and scoring priority."""

import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from monailabel.app import app
from monailabel.config import settings
from monailabel.interfaces.exception import MONAILabelException
from monailabel.utils.async_tasks.utils import background_executors, stop_background_task
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from hybridseg.errors import UserError
from hybridseg.monai_label.launch import LOOPBACK


async def _check_request(
    request: Request, call_next: Callable[[Request], Awaitable[Response]]
) -> Response:
    """Reject cross-origin requests, which MONAI Label allows, and changes to the weights."""
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    trusted = [str(allowed).rstrip("/") for allowed in settings.MONAI_LABEL_CORS_ORIGINS]
    is_cross_origin = (
        origin is not None and urlsplit(origin).netloc != host and origin not in trusted
    )
    is_loopback = settings.MONAI_LABEL_APP_CONF["host"] in LOOPBACK
    if is_cross_origin or (is_loopback and urlsplit(f"//{host}").hostname not in LOOPBACK):
        return JSONResponse({"detail": "Requests from other sites are refused."}, 403)
    model_route = f"{settings.MONAI_LABEL_API_STR}/model/"
    if request.method in ("PUT", "DELETE") and request.url.path.startswith(model_route):
        detail = "Weights are never replaced or deleted. Pass another run to tools/label instead."
        return JSONResponse({"detail": detail}, 405)
    return await call_next(request)


def _handle_user_error(request: Request, error: Exception) -> Response:
    return JSONResponse({"detail": str(error)}, 400)


def _handle_unknown_name(request: Request, error: Exception) -> Response:
    """Return 404 for MONAI Label's exception on an unknown model, strategy, image or label."""
    return JSONResponse({"detail": getattr(error, "msg", str(error))}, 404)


@asynccontextmanager
async def _manage_scoring(application: Any) -> AsyncIterator[None]:
    """Run background scoring at the lowest priority, and stop it with the server."""
    if sys.platform == "linux":  # The policy is per thread, and a subprocess inherits it.
        set_idle_policy = partial(os.sched_setscheduler, 0, os.SCHED_IDLE, os.sched_param(0))
        background_executors["scoring"] = ThreadPoolExecutor(1, initializer=set_idle_policy)
    async with _lifespan(application):
        yield
    stop_background_task("scoring")


_lifespan, app.router.lifespan_context = app.router.lifespan_context, _manage_scoring
app.add_middleware(BaseHTTPMiddleware, dispatch=_check_request)
app.add_exception_handler(UserError, _handle_user_error)
app.add_exception_handler(MONAILabelException, _handle_unknown_name)
