"""The page's layout, and the one event that keeps it up to date."""

import json
import time
from pathlib import Path
from typing import Any

import gradio as gr

from sam3_triton.app import screen
from sam3_triton.app.answers import LOWEST_CONF, View
from sam3_triton.app.backend import Service
from sam3_triton.app.edits import Edit
from sam3_triton.prompts import Box

STATIC = Path(__file__).parent / "static"
PREFIX = "sam3"  # of the app's own routes


def theme() -> gr.themes.Base:
    """Its fonts come with Gradio, so nothing is loaded from another host."""
    font = [gr.themes.LocalFont("IBM Plex Sans", weights=(400, 700)), "system-ui", "sans-serif"]
    return gr.themes.Default(primary_hue="indigo", neutral_hue="slate", font=font).set(
        body_background_fill="*neutral_50",
        body_background_fill_dark="*neutral_950",
        block_background_fill_dark="*neutral_900",
        body_text_color_subdued="*neutral_500",
        body_text_color_subdued_dark="*neutral_400",
        button_primary_background_fill="*primary_600",
        block_radius="12px",
        input_radius="10px",
        button_large_radius="10px",
        layout_gap="12px",
    )


def styles() -> str:
    """For the page's head. Gradio rewrites what it is given as `css`, and breaks media queries."""
    sheets = (path.read_text(encoding="utf-8") for path in sorted(STATIC.rglob("*.css")))
    return f"<style>{''.join(sheets)}</style>"


def build(backend: Service) -> gr.Blocks:
    with gr.Blocks(title="SAM 3", analytics_enabled=False, fill_width=True) as page:
        _scripted("status.js", "element")
        with gr.Row(elem_classes="image-tab"):
            with gr.Column(scale=5, min_width=320):
                with gr.Row(elem_id="ask"):
                    phrases = gr.Textbox(
                        label="What to find",
                        placeholder="What to find, with commas between",
                        container=False,
                        max_lines=1,
                        elem_id="phrases",
                    )
                    find = gr.Button("Find", variant="primary", scale=0, min_width=84)
                template = (STATIC / "stage.html").read_text(encoding="utf-8")
                stage = _scripted("stage.js", "element, props", template)
            with gr.Column(scale=2, min_width=320):
                conf = gr.Slider(LOWEST_CONF, 1, 0.5, step=0.01, label="Confidence", elem_id="conf")
                views = [("Masks", "masks"), ("Boxes", "boxes"), ("Semantic", "semantic")]
                view = gr.Radio(views, value="masks", label="View", show_label=False)
                group = gr.Checkbox(
                    label="Group similar",
                    info="For boxes without text: find all that look alike.",
                    elem_id="group",
                )
                results = _scripted("results.js", "element, props, watch")
        with gr.Row(elem_classes="image-tab"):
            python = _code("Python", "python")
            curl = _code("curl", "shell")
        with gr.Row(elem_classes="video-tab"):
            _scripted("video/tab.js", "element")

        def refresh(
            drawn: Any, text: str | None, threshold: float | None, shown: View, similar: bool
        ) -> tuple[str, str, str]:
            drawn = drawn or {"picture": "", "boxes": [], "edits": []}
            boxes = tuple(Box(**box) for box in drawn["boxes"])
            edits = tuple(map(Edit.from_page, drawn["edits"]))
            controls = screen.Controls(
                drawn["picture"], text or "", boxes, threshold, similar, shown, edits
            )
            now = screen.render(backend, controls)
            # Gradio passes on only values that differ, and a retry may well give the same one.
            return json.dumps(now.content | {"sent": time.time()}), now.python, now.curl

        controls = [stage, phrases, conf, view, group]
        changes = [control.change for control in controls if control is not phrases]
        gr.on(
            [*changes, phrases.submit, find.click],
            refresh,
            controls,
            [results, python, curl],
            trigger_mode="always_last",  # one call at a time: answers cannot overtake each other
            preprocess=False,  # a half-typed confidence is no reason for a pop-up
            queue=False,  # the server has the queue
            show_progress="hidden",
            api_visibility="private",
        )
    return page


def _scripted(module: str, arguments: str, template: str = "") -> gr.HTML:
    """The value stays out of the template: Gradio evaluates templates as JavaScript."""
    address = f"new URL('{PREFIX}/static/{module}', document.baseURI)"
    script = f"import({address}).then((module) => module.mount({arguments}));"
    return gr.HTML(html_template=template, js_on_load=script, apply_default_css=False)


def _code(label: str, language: str) -> gr.Code:
    return gr.Code(
        screen.NO_CALL,
        lines=3,
        min_width=320,
        label=label,
        language=language,
        interactive=False,
        wrap_lines=True,
        show_line_numbers=False,
        buttons=["copy"],
        elem_id=label.lower(),
    )
