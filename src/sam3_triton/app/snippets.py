"""The Python and curl calls that give what is on screen."""

import json
import re
import shlex
from dataclasses import dataclass

from sam3_triton.prompts import Box, Prompt, format_phrases


@dataclass(frozen=True)
class Snippet:
    file_name: str
    prompts: tuple[Prompt, ...]  # all with the same boxes
    conf: float
    group_similar: bool

    @property
    def flags(self) -> list[str]:
        """The options that are on and change the answer."""
        grouped = self.group_similar and not self.prompts[0].text
        return ["group_similar"] * grouped


def python(call: Snippet, url: str) -> str:
    boxes = call.prompts[0].boxes
    prompts = [_literal(prompt.text) for prompt in call.prompts]
    lines = [f"from sam3_triton import {'Box, Client, Prompt' if boxes else 'Client'}", ""]
    if boxes:
        lines += ["boxes = [", *(f"    {_box(box)}," for box in boxes), "]"]
        prompts = [f"Prompt({text}, boxes)" for text in prompts]
        prompts = prompts if call.prompts[0].text else ["Prompt(boxes=boxes)"]
    lines.append(f"prompts = [{', '.join(prompts)}]")
    options = [f"conf={call.conf!r}", *(f"{flag}=True" for flag in call.flags)]
    arguments = [_literal(call.file_name), "prompts", *options]
    lines += [
        f"with Client({_literal(url)}) as client:",
        f"    found = client.segment({', '.join(arguments)})",
        "print(found.labels, found.scores, found.boxes)",
    ]
    return "\n".join(lines)


def curl(call: Snippet, http_url: str, needs_key: bool) -> str:
    name = "./-" if call.file_name == "-" else call.file_name  # curl reads "-" as standard input
    if not re.fullmatch(r"[\w./-]+", name):  # and gives ";" and "," meanings of its own
        name = '"' + re.sub(r'(["\\])', r"\\\1", name) + '"'
    fields = {
        "prompt": format_phrases(prompt.text for prompt in call.prompts),
        "boxes": " ".join(map(str, call.prompts[0].boxes)),
        "conf": repr(call.conf),
        **dict.fromkeys(call.flags, "true"),
    }
    lines = [f"curl {shlex.quote(http_url + '/v1/segment')}"]
    if needs_key:
        lines.append('-H "Authorization: Bearer $SAM3_API_KEY"')
    lines.append(f"-F {shlex.quote('image=@' + name)}")
    # Not -F, which would read a file for a phrase that starts with "@" or "<".
    lines += [
        f"--form-string {shlex.quote(f'{field}={value}')}"
        for field, value in fields.items()
        if value
    ]
    return " \\\n  ".join(lines)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else repr(text)


def _box(box: Box) -> str:
    numbers = ", ".join(f"{value:g}" for value in (box.x, box.y, box.w, box.h))
    return f"Box({numbers})" if box.positive else f"Box({numbers}, positive=False)"
