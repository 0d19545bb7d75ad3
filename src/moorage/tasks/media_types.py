"""Parse the Content-Type and Accept headers."""

from dataclasses import dataclass
from email.message import Message
from typing import Literal

Format = Literal["json", "lines", "csv", "text", "npy", "image", "audio", "binary"]

JSON = "application/json"
JSON_LINES = "application/jsonlines"
_FORMATS: dict[str, Format] = {
    JSON: "json",
    # curl sends the form type unless told otherwise.
    "application/x-www-form-urlencoded": "json",
    "": "json",
    JSON_LINES: "lines",
    "application/x-jsonlines": "lines",
    "application/jsonl": "lines",
    "application/x-ndjson": "lines",
    "text/csv": "csv",
    "text/plain": "text",
    "application/x-text": "text",
    "application/x-npy": "npy",
    "application/x-image": "image",
    "application/octet-stream": "binary",
}


@dataclass(frozen=True, slots=True)
class MediaType:
    name: str
    charset: str | None = None
    quality: float = 1

    @property
    def format(self) -> Format | None:
        by_family: dict[str, Format] = {"image": "image", "audio": "audio"}
        return _FORMATS.get(self.name) or by_family.get(self.name.partition("/")[0])


def media_type(header: str | None) -> MediaType:
    parsed = Message()
    parsed["Content-Type"] = header or ""
    try:
        quality = float(str(parsed.get_param("q", 1)))
    except ValueError:
        quality = 1
    name = (header or "").partition(";")[0].strip().lower()
    return MediaType(name, parsed.get_content_charset(), quality)


def accepted(header: str | None) -> list[MediaType]:
    """The types of an Accept header, the most wanted first."""
    types = [media_type(part) for part in (header or "*/*").split(",")[:32]]
    return sorted((each for each in types if each.quality > 0), key=lambda each: -each.quality)
