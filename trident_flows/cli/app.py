"""The commands and their options. Each imports what it needs, so that all start quickly."""

from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trident_flows.cli.output import Format, say

if TYPE_CHECKING:
    from trident_flows.advisor.advisor import Advisor

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Task = Annotated[str, typer.Argument(help="The task's name.", show_default=False)]
AnyTask = Annotated[str | None, typer.Argument(help="Only this task.", show_default=False)]
Form = Annotated[Format, typer.Option("--format", "-f", case_sensitive=False, help="How to print.")]
Db = Annotated[
    str | None,
    typer.Option(help="The store, as a path or URL. By default, TRIDENT_DB.", show_default=False),
]
InputBytes = Annotated[
    str | None,
    typer.Option(
        metavar="N", help="The input's size: bytes, or a quantity like 200Mi.", show_default=False
    ),
]


def _open(db: str | None) -> "Advisor":
    from trident_flows.advisor.advisor import Advisor
    from trident_flows.history.location import locate

    return Advisor(locate(db))


def _input_size(text: str | None) -> int | None:
    from trident_flows.model.units import parse_memory

    if text is None:
        return None
    return 0 if text.strip() == "0" else parse_memory(text, "--input-bytes")


def _show_version(asked: bool) -> None:
    if asked:
        say(version("trident-flows"))
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    """Size and parallelise tasks from what they really used."""


@app.command()
def status(form: Form = Format.TABLE, db: Db = None) -> None:
    """Every task's declared, used and recommended memory."""
    from trident_flows.cli import tasks

    with _open(db) as advisor:
        tasks.status(advisor, form)


@app.command()
def history(
    task: AnyTask = None,
    last: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Only the newest N. A table shows 100 by default."),
    ] = None,
    form: Form = Format.TABLE,
    db: Db = None,
) -> None:
    """Attempts, oldest first."""
    from trident_flows.cli import records

    with _open(db) as advisor:
        records.history(advisor, task, last, form)


@app.command()
def recommend(
    task: Task, input_bytes: InputBytes = None, form: Form = Format.TABLE, db: Db = None
) -> None:
    """The size of a task's next attempt."""
    from trident_flows.cli import tasks

    size = _input_size(input_bytes)
    with _open(db) as advisor:
        tasks.recommend(advisor.summary(task, size), form)


@app.command()
def explain(
    task: Task, input_bytes: InputBytes = None, form: Form = Format.TABLE, db: Db = None
) -> None:
    """The evidence behind a task's size, and each step from it to the number."""
    from trident_flows.cli import tasks

    size = _input_size(input_bytes)
    with _open(db) as advisor:
        tasks.explain(advisor.summary(task, size), form)


@app.command()
def drift(task: AnyTask = None, form: Form = Format.TABLE, db: Db = None) -> None:
    """Lasting changes in memory or run time that input size does not explain."""
    from trident_flows.cli import records

    with _open(db) as advisor:
        records.drift(advisor, task, form)


@app.command()
def plan(
    spec: Annotated[
        Path, typer.Argument(help="Pools and stages, in YAML or JSON.", show_default=False)
    ],
    form: Form = Format.TABLE,
) -> None:
    """Replicas and pools for each stage of a pipeline."""
    from trident_flows.cli import plans

    plans.show(spec, form)


@app.command("import")
def import_(
    files: Annotated[
        list[Path], typer.Argument(help="CSV files, gzipped or not.", show_default=False)
    ],
    form: Form = Format.TABLE,
    db: Db = None,
) -> None:
    """Add finished attempts from files. If any row is bad, nothing is added."""
    from trident_flows.cli import records

    with _open(db) as advisor:
        records.import_files(advisor, files, form)
