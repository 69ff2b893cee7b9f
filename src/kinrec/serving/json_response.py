"""A JSON response that pydantic's serializer renders."""

from pydantic_core import to_json
from starlette import responses


class JSONResponse(responses.JSONResponse):
    """Starlette's uses the `json` module, which takes several times as long for the floats of a list."""

    def render(self, content: object) -> bytes:
        return to_json(content, inf_nan_mode="null")
