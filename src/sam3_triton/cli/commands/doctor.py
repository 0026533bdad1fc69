"""`sam3 doctor`"""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Option

from sam3_triton.cli import options
from sam3_triton.deployment import DEFAULT_CHECKPOINT

if TYPE_CHECKING:
    from sam3_triton.doctor.examine import Outlook
    from sam3_triton.doctor.findings import Finding

_MARKS = {"ok": ("ok", "green"), "warning": ("note", "yellow"), "failed": ("NO", "bold red")}


def doctor(
    checkpoint: Annotated[
        str, Option(help="The weights to check access to. With --docker, set CHECKPOINT instead.")
    ] = DEFAULT_CHECKPOINT,
    docker: Annotated[
        bool, Option("--docker", help="Check only what `just serve` needs; exit with 1 on a lack.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Say what works on this machine, how to mend the rest, and which runtimes will run."""
    from sam3_triton.doctor.examine import examine, examine_for_docker, outlooks
    from sam3_triton.doctor.system import describe
    from sam3_triton.host.gpus import find_driver

    driver = find_driver()
    findings = examine_for_docker(driver) if docker else examine(checkpoint, driver)
    runtimes = [] if docker else outlooks(findings)
    lacks = [finding.name for finding in findings if finding.status == "failed"]
    if as_json:
        report = {"format": 1, "findings": findings, "runtimes": runtimes, **describe(driver)}
        print(json.dumps(report, default=asdict))
    else:
        console = Console(highlight=False, markup=False)
        console.print(_table(findings), "")
        if docker:
            verdict = f"Not ready for Docker. Mend: {', '.join(lacks)}."
            console.print(verdict if lacks else "Ready for Docker.", soft_wrap=True)
        else:
            console.print("Runtimes here:", *map(_sentence, runtimes), sep="\n", soft_wrap=True)
    raise typer.Exit(1 if docker and lacks else 0)


def _table(findings: list["Finding"]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for finding in findings:
        text = Text.assemble(
            finding.detail, (f"\nFix: {finding.fix}" if finding.fix else "", "cyan")
        )
        table.add_row(Text(*_MARKS[finding.status]), finding.name, text)
    return table


def _sentence(outlook: "Outlook") -> str:
    if outlook.needs:
        return f"  {outlook.runtime:<9} no: needs {', '.join(outlook.needs)}"
    where = "GPU" if outlook.device == "cuda" else "CPU"
    return f"  {outlook.runtime:<9} yes, on the {where}: {', '.join(outlook.uses)}"
