"""The fields of the `/v1` routes, and their answer as the OpenAPI document describes it."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, ValidationError, create_model

from sam3_triton.errors import InvalidInput, Unsupported
from sam3_triton.request import DetectRequest, SelectRequest, options_of
from sam3_triton.server.http import form

_REPEATABLE = ("prompt", "boxes", "exemplar", "object")
MAX_TEXT_BYTES = 250_000  # of all fields but the image and exemplars, together


def _options(request: type) -> dict[str, Any]:
    """A form has no None, so 0 stands for it."""
    return {
        name: (
            x.kind,
            Field(x.default or x.kind(), description=x.help + " 0 for no limit." * (x.kind is int)),
        )
        for name, x in options_of(request).items()
        if x.help
    }


class Form(BaseModel):
    """What all the routes take."""

    example: ClassVar[str]
    request: ClassVar[type]
    max_text_bytes: ClassVar[int] = MAX_TEXT_BYTES

    image_id: str = Field("", description="An earlier answer's, in place of the image.")
    masks: bool = True
    polygons: bool = Field(False, description="Add each mask's outline as `polygons`.")
    format: Literal["json", "png", "jpeg", "cutouts", "masks"] = Field(
        "json",
        description="`png` and `jpeg` return the drawn picture instead of JSON; `cutouts` and "
        "`masks`, a zip file with a PNG for each object.",
    )
    blur: bool = Field(False, description="In the picture, blur the objects, and draw nothing.")
    timeout: float = Field(120, ge=0.001, le=3600, description="Give up after this many seconds.")

    def options(self) -> dict[str, Any]:
        kinds = options_of(self.request)
        given = self.model_dump(include=set(kinds)) | {"masks": self.masks or self.polygons}
        return {name: (x or None) if kinds[name].kind is int else x for name, x in given.items()}

    @classmethod
    def read(cls, fields: list[form.Field]) -> Self:
        """Strictly: a misspelt option that was ignored would give a silently wrong answer."""
        size = sum(len(field.content) for field in fields if field.name != "exemplar")
        if size > cls.max_text_bytes:
            raise InvalidInput(
                f"the prompts and options have {size:,} bytes; the limit is {cls.max_text_bytes:,}"
            )
        values: dict[str, Any] = {}
        for given, content, _ in fields:
            name = given.replace("-", "_")
            if name not in cls.model_fields:
                own = sorted(cls.model_fields, key=lambda name: name not in _REPEATABLE)
                known = ", ".join(["image", *own])
                raise Unsupported(f"there is no field {given[:40]!r}; the fields are {known}")
            try:
                text = content.decode("utf-8-sig").strip()
            except UnicodeDecodeError:
                raise InvalidInput(f"{name} is not UTF-8 text") from None
            if not text and name != "object":  # without that one, the others would lose their rows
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
            "additionalProperties": False,
        }
        return {"required": True, "content": {"multipart/form-data": {"schema": body}}}


class SegmentForm(create_model("Detect", __base__=Form, **_options(DetectRequest))):  # type: ignore[misc]
    example: ClassVar[str] = "curl -F image=@photo.jpg -F prompt=person"
    request: ClassVar[type] = DetectRequest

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


class SelectForm(create_model("Select", __base__=Form, **_options(SelectRequest))):  # type: ignore[misc]
    example: ClassVar[str] = "curl -F image=@photo.jpg -F object=88,93"
    request: ClassVar[type] = SelectRequest
    max_text_bytes: ClassVar[int] = 1_000_000  # room for every click, as floats print

    object: list[str] = Field(
        [],
        description="One object, in pixels: `x,y` is a click on it, `neg:x,y` one outside it and "
        "`x,y,w,h` its box, with spaces between them.",
        examples=[["88,93"]],
    )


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
    detections: list[Detection] = Field(description="Best first, or as they were selected.")
    semantic: list[SemanticMask] | None = Field(None, description="With `semantic`.")
    warnings: list[str] | None = Field(None, description="Left out if there are none.")
    image_id: str | None = Field(None, description="Stands for the image while the server has it.")
