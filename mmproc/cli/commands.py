"""What our commands add to typer: help as plain text, and groups of flags that are declared once."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperCommand


class SectionedCommand(TyperCommand):
    """Its help lists the flags under headings. Rich's boxes cut them short at 80 columns."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            row = parameter.get_help_record(ctx)
            usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
            if row is not None:
                sections.setdefault(getattr(parameter, "rich_help_panel", None) or usual, []).append(row)
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


def with_plain_help(app: typer.Typer) -> typer.Typer:
    """Give the app's commands plain help. A summary is the first paragraph, not cut short."""
    for command in app.registered_commands:
        if command.cls is TyperCommand:
            command.cls = SectionedCommand
        command.short_help = (command.callback.__doc__ or "").partition("\n\n")[0]
    return app


Command = Callable[..., None]


def flag_group(
    parameter: str, group: type[Any], convert: Callable[[Any], Any] | None = None
) -> Callable[[Command], Command]:
    """A decorator that replaces a command's `parameter` by one flag for each field of the dataclass `group`.

    The fields are annotated as typer's parameters are. The command is called with an instance of `group`
    as that parameter, or with what `convert` makes of the instance.
    """
    annotations = typing.get_type_hints(group, include_extras=True)
    flags = [
        inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=field.default,
            annotation=annotations[field.name],
        )
        for field in dataclasses.fields(group)
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            values = group(**{flag.name: arguments.pop(flag.name) for flag in flags})
            arguments[parameter] = convert(values) if convert else values
            command(**arguments)

        own = inspect.signature(command, eval_str=True).parameters.values()
        parameters = [each for each in own if each.name != parameter] + flags
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate
