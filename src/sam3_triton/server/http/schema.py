"""The fields of `POST /v1/segment`, and its answer as the OpenAPI document describes it."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, create_model

from sam3_triton.errors import InvalidInput, Unsupported
from sam3_triton.request import DetectRequest, options_of
from sam3_triton.server.http import form

_REPEATABLE = ("prompt", "boxes", "exemplar")
MAX_TEXT_BYTES = 250_000  # of all fields but the image and exemplars, together


# A form has no None, so 0 stands for it.
OPTIONS: dict[str, Any] = {
    name: (
        x.kind,
        Field(x.default or x.kind(), description=x.help + " 0 for no limit." * (x.kind is int)),
    )
    for name, x in options_of(DetectRequest).items()
    if x.help
}


class SegmentForm(create_model("Options", **OPTIONS)):  # type: ignore[misc]
    prompt: list[str] = Field(
        [],
        description=r"Phrases, with commas between them. Write `\,` for a comma in one.",
        examples=[["circle"]],
    )
    boxes: list[str] = Field(
        [],
        description="Examples in pixels, `pos:x,y,w,h neg:x,y,w,h`. They apply to each phrase.",
        examples=[[]],
    )
    exemplar: list[str] = Field(
        [], description="The content of a file saved by `sam3 exemplar`.", examples=[[]]
    )
    tile: int = Field(0, description="Also look at tiles of this many pixels a side. 0 for none.")
    polygons: bool = Field(False, description="Add each mask's outline as `polygons`.")
    format: Literal["json", "png", "jpeg"] = Field(
        "json", description="`png` and `jpeg` return the drawn picture instead of JSON."
    )
    blur: bool = Field(False, description="In the picture, blur the objects, and draw nothing.")
    timeout: float = Field(120, ge=0.001, le=3600, description="Give up after this many seconds.")

    def options(self) -> dict[str, Any]:
        given = self.model_dump(include=set(OPTIONS)) | {"masks": self.masks or self.polygons}
        return {name: (x or None) if OPTIONS[name][0] is int else x for name, x in given.items()}

    @classmethod
    def read(cls, fields: list[form.Field]) -> Self:
        """Strictly: a misspelt option that was ignored would give a silently wrong answer."""
        if (
            size := sum(len(field.content) for field in fields if field.name != "exemplar")
        ) > MAX_TEXT_BYTES:
            raise InvalidInput(
                f"the prompts and options have {size:,} bytes; the limit is {MAX_TEXT_BYTES:,}"
            )
        values: dict[str, Any] = {}
        for given, content, _ in fields:
            name = given.replace("-", "_")
            if name not in cls.model_fields:
                known = ", ".join(dict.fromkeys(["image", *_REPEATABLE, *cls.model_fields]))
                raise Unsupported(f"there is no field {given[:40]!r}; the fields are {known}")
            try:
                text = content.decode("utf-8-sig").strip()
            except UnicodeDecodeError:
                raise InvalidInput(f"{name} is not UTF-8 text") from None
            if not text:
                continue  # as a browser sends an input that was left blank
            if name in _REPEATABLE:
                values.setdefault(name, []).append(text)
            elif values.setdefault(name, text) != text:
                raise InvalidInput(f"{name} is given twice, with different values")
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            wanted = first["msg"].replace("Input should", "it must").partition(", unable")[0]
            raise InvalidInput(f"{first['loc'][0]} is {first['input'][:40]!r}; {wanted}") from None

    @classmethod
    def openapi(cls) -> dict[str, Any]:
        image = {"type": "string", "format": "binary", "description": "The image file."}
        fields = {"image": image} | cls.model_json_schema()["properties"]
        body = {
            "type": "object",
            "properties": fields,
            "required": ["image"],
            "additionalProperties": False,
        }
        return {"required": True, "content": {"multipart/form-data": {"schema": body}}}


class Mask(BaseModel):
    size: tuple[int, int] = Field(description="Height and width.")
    counts: str = Field(description="COCO's compressed run lengths.")


Polygons = Annotated[
    list[list[float]] | None,
    Field(description="With `polygons`: a list x1, y1, x2, y2, ... for each piece, as in COCO."),
]


class Detection(BaseModel):
    label: str
    score: float
    box: tuple[float, float, float, float] = Field(description="x1, y1, x2, y2 in pixels.")
    mask: Mask | None = Field(None, description="Left out with `masks=false`.")
    polygons: Polygons = None


class SemanticMask(BaseModel):
    label: str
    mask: Mask
    polygons: Polygons = None


class Answer(BaseModel):
    width: int = Field(description="Of the upright image.")
    height: int
    detections: list[Detection] = Field(description="Best first.")
    semantic: list[SemanticMask] | None = Field(None, description="With `semantic`.")
    warnings: list[str] | None = Field(None, description="Left out if there are none.")
