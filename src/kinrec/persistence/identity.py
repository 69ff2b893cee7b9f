"""What tells one model from another: its id and its times."""

import secrets
import time
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Self

from kinrec.utils.type_tags import register_persistent_type

MODEL_ID_BYTES = 6


def generate_model_id() -> str:
    return secrets.token_hex(MODEL_ID_BYTES)


def format_time(unix_time: float, timespec: str = "seconds") -> str:
    """Return ISO 8601 in UTC, with the precision `timespec` of `datetime.isoformat`."""
    return datetime.fromtimestamp(unix_time, UTC).isoformat(timespec=timespec).replace("+00:00", "Z")


@register_persistent_type("model_identity")
@dataclass(frozen=True)
class ModelIdentity:
    #: A fit creates a new id, and so does an update that does more than forget. A server's fold keeps it.
    id: str = field(default_factory=generate_model_id)
    #: As `format_time` returns it. None for a model of format 1.
    fitted_at: str | None = None
    #: The time of the latest update or fold, if any.
    updated_at: str | None = None

    def mark_updated(self) -> Self:
        return replace(self, updated_at=format_time(time.time()))
