"""Authentication, the protection of writes from other sites, and the security headers of every response."""

import hmac
from dataclasses import dataclass

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kinrec.serving.config import TOKEN_VARIABLE
from kinrec.serving.console_files import STATIC_FILES
from kinrec.serving.errors import build_error_response

#: These need no token, as they reveal nothing about any user.
PUBLIC_PATHS = {*STATIC_FILES, "/health", "/openapi.json"}
#: By method, the start of each path that changes the store.
WRITE_PATH_PREFIXES = {"POST": ("/events", "/items"), "DELETE": ("/users/",)}
SECURITY_HEADERS = [
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
    (b"content-security-policy", b"default-src 'self'; img-src data:; frame-ancestors 'none'"),
]
#: Reverse proxies, tunnels, CDNs and service meshes add headers whose names start or end like these.
PROXY_HEADER_PREFIXES = (b"forwarded", b"x-forwarded", b"x-original-", b"x-envoy-", b"cf-", b"cdn-loop", b"tailscale-")
PROXY_HEADER_SUFFIXES = (b"via", b"-ip", b"-forwarded-for")


@dataclass(frozen=True)
class AuthMiddleware:
    """Requires `token` or, if there is none, a direct connection. It decides before any of the body is read."""

    app: ASGIApp
    token: SecretStr | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_security_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *SECURITY_HEADERS]
            await send(message)

        error_response = None
        if scope["type"] == "http" and scope["path"] not in PUBLIC_PATHS:
            error_response = _check_token(scope, self.token) if self.token else _check_direct_connection(scope)
            if error_response is None and scope["path"].startswith(WRITE_PATH_PREFIXES.get(scope["method"], ())):
                error_response = _check_same_origin(scope) or _check_json_content_type(scope)
        await (error_response or self.app)(scope, receive, send_with_security_headers)


def _check_token(scope: Scope, expected_token: SecretStr) -> Response | None:
    scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
    expected_bytes = expected_token.get_secret_value().encode()
    if scheme.lower() == "bearer" and hmac.compare_digest(token.strip().encode("latin-1"), expected_bytes):
        return None
    error = ("header", "authorization"), "Send the server's token, as Authorization: Bearer TOKEN."
    return build_error_response(401, [error], {"www-authenticate": "Bearer"})


def _check_direct_connection(scope: Scope) -> Response | None:
    """A proxy makes a server on loopback reachable from other hosts, so its requests need a token."""
    for name, value in scope["headers"]:
        # nginx by default adds no header of its own. HTTP/1.0 closes anyway, so a direct client does not ask for that.
        is_nginx = name == b"connection" and value == b"close" and scope["http_version"] == "1.0"
        if is_nginx or name.startswith(PROXY_HEADER_PREFIXES) or name.endswith(PROXY_HEADER_SUFFIXES):
            message = f"This request came through a proxy. To serve those, start the server with {TOKEN_VARIABLE} set."
            return build_error_response(403, [(("header", name.decode("latin-1")), message)])
    return None


def _check_same_origin(scope: Scope) -> Response | None:
    """A page cannot forge these headers, and a client that is not a browser sends neither.

    Sec-Fetch-Site decides if it is present, as a proxy may change Host. Its value for another port is `same-site`.
    """
    headers = Headers(scope=scope)
    if "sec-fetch-site" in headers:
        name, is_same_origin = "sec-fetch-site", headers["sec-fetch-site"] in ("same-origin", "none")
    else:
        own_origins = [f"{scheme}://{headers.get('host')}" for scheme in ("http", "https")]
        name, is_same_origin = "origin", headers.get("origin") in (None, *own_origins)
    if is_same_origin:
        return None
    message = "A page from another origin cannot write to this server. Send the request from your backend."
    return build_error_response(403, [(("header", name), message)])


def _check_json_content_type(scope: Scope) -> Response | None:
    """A browser sends neither JSON nor a DELETE to another origin without a CORS preflight, which always fails here."""
    media_type = Headers(scope=scope).get("content-type", "").partition(";")[0].strip().lower()
    if scope["method"] == "DELETE" or media_type == "application/json":
        return None
    return build_error_response(415, [(("header", "content-type"), "Send JSON, with Content-Type: application/json.")])
