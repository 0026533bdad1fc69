"""The Python and curl calls that give what is on screen."""

import json
import re
import shlex
from collections.abc import Iterable
from dataclasses import astuple, dataclass

from sam3_triton.app.edits import Edit, Outline
from sam3_triton.hints import Hint
from sam3_triton.prompts import BOX_LABEL, Prompt, format_phrases

# By its place, not its row: objects that score alike may come in another order.
_WITHOUT = '''
def without(found, label, box):
    """Drop the object with this label that is nearest to this box."""
    rows = [row for row, name in enumerate(found.labels) if name == label]
    nearest = min(rows, key=lambda row: abs(found.boxes[row] - box).sum())
    return found[[row != nearest for row in range(len(found))]]
'''


@dataclass(frozen=True)
class Snippet:
    file_name: str
    prompts: tuple[Prompt, ...]  # all with the same boxes
    conf: float
    group_similar: bool
    clicked: tuple[Edit, ...] = ()
    dropped: tuple[Outline, ...] = ()  # of what the prompts find

    @property
    def flags(self) -> list[str]:
        """The options that are on and change the answer."""
        grouped = self.group_similar and not self.prompts[0].text
        return ["group_similar"] * grouped


def python(call: Snippet, url: str) -> str:
    names, setup, calls, edits = {"Client"}, [], [], []
    image = _literal(call.file_name)
    if call.prompts:
        prompts = [_literal(prompt.text) for prompt in call.prompts]
        if boxes := call.prompts[0].boxes:
            names |= {"Box", "Prompt"}
            setup += ["boxes = [", *(f"    {_hint(box)}," for box in boxes), "]"]
            prompts = [f"Prompt({text}, boxes)" for text in prompts]
            prompts = prompts if call.prompts[0].text else ["Prompt(boxes=boxes)"]
        setup.append(f"prompts = [{', '.join(prompts)}]")
        options = [f"conf={call.conf!r}", *(f"{flag}=True" for flag in call.flags)]
        calls.append(f"    found = client.segment({image}, prompts, {', '.join(options)})")
    for gone in call.dropped:
        edits.append(f"found = without(found, {_literal(gone.label)}, [{_corners(gone)}])")
    labels = [edit.label for edit in call.clicked]
    renames = any(label != BOX_LABEL for label in labels)
    if call.clicked:
        names |= {type(hint).__name__ for edit in call.clicked for hint in edit.hints}
        objects = [f"    [{', '.join(map(_hint, edit.hints))}]," for edit in call.clicked]
        setup += ["objects = [", *objects, "]"]
        name = "clicked" if call.prompts else "found"
        calls.append(f"    {name} = client.select({image}, objects)")
        if renames:
            listed = ", ".join(map(_literal, labels))
            edits.append(f"{name} = replace({name}, prompt_labels=[{listed}])")
        if call.prompts:
            names.add("Detections")
            edits.append("found = Detections.merge([found, clicked])")
    return "\n".join(
        [
            *["from dataclasses import replace"] * renames,
            f"from sam3_triton import {', '.join(sorted(names))}",
            _WITHOUT if call.dropped else "",
            *setup,
            f"with Client({_literal(url)}) as client:",
            *calls,
            *edits,
            "print(found.labels, found.scores, found.boxes)",
        ]
    )


def curl(call: Snippet, http_url: str, needs_key: bool) -> str:
    name = "./-" if call.file_name == "-" else call.file_name  # curl reads "-" as standard input
    if not re.fullmatch(r"[\w./-]+", name):  # and gives ";" and "," meanings of its own
        name = '"' + re.sub(r'(["\\])', r"\\\1", name) + '"'

    def command(route: str, fields: Iterable[tuple[str, str]]) -> str:
        lines = [f"curl {shlex.quote(f'{http_url}/v1/{route}')}"]
        if needs_key:
            lines.append('-H "Authorization: Bearer $SAM3_API_KEY"')
        lines.append(f"-F {shlex.quote('image=@' + name)}")
        # Not -F, which would read a file for a phrase that starts with "@" or "<".
        lines += [
            f"--form-string {shlex.quote(f'{field}={value}')}" for field, value in fields if value
        ]
        return " \\\n  ".join(lines)

    commands = []
    if call.prompts:
        fields = {
            "prompt": format_phrases(prompt.text for prompt in call.prompts),
            "boxes": " ".join(map(str, call.prompts[0].boxes)),
            "conf": repr(call.conf),
            **dict.fromkeys(call.flags, "true"),
        }
        commands.append(command("segment", fields.items()))
    # No label in a comment: zsh would run it when it is pasted.
    commands += [f"# Leave out the object with the box {_corners(gone)}" for gone in call.dropped]
    if call.clicked:
        objects = [("object", " ".join(map(str, edit.hints))) for edit in call.clicked]
        commands.append(command("select", objects))
    return "\n".join(commands)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else repr(text)


def _hint(hint: Hint) -> str:
    *place, positive = astuple(hint)
    numbers = ", ".join(f"{value:g}" for value in place)
    return f"{type(hint).__name__}({numbers}{'' if positive else ', positive=False'})"


def _corners(outline: Outline) -> str:
    return ", ".join(str(round(value, 2)) for value in outline.box)
