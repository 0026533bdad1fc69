"""Reading a multipart form in memory, with no temporary file and no guess at an encoding."""

from io import BytesIO
from typing import NamedTuple, cast

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import FormParser, parse_options_header

from sam3_triton.errors import InvalidInput

MAX_FIELDS = 2000


class Field(NamedTuple):
    name: str
    content: bytes
    file_name: str = ""  # only ever shown, in errors


def parse(body: bytes, content_type: str) -> list[Field]:
    boundary = parse_options_header(content_type)[1].get(b"boundary")
    if not boundary:
        raise InvalidInput("Content-Type names no boundary; let your HTTP library set that header")
    fields: list[Field] = []
    complete = []

    def add(name: bytes | None, content: bytes | None, file_name: bytes | None = None) -> None:
        if len(fields) == MAX_FIELDS:
            raise InvalidInput(f"the form has over {MAX_FIELDS:,} fields, which is the limit")
        named, shown = ((text or b"").decode(errors="replace") for text in (name, file_name))
        fields.append(Field(named, content or b"", shown[:200]))

    try:
        FormParser(
            "multipart/form-data",
            lambda field: add(field.field_name, field.value),
            lambda file: add(
                file.field_name, cast(BytesIO, file.file_object).getvalue(), file.file_name
            ),
            lambda: complete.append(True),
            boundary,
            config={"MAX_MEMORY_FILE_SIZE": len(body)},
        ).write(body)
    except FormParserError as error:
        raise InvalidInput(f"the form is damaged: {error}") from None
    if not complete:
        raise InvalidInput("the form is truncated: its closing boundary is missing")
    return fields
