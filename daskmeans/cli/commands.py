"""Registration of commands whose parameters are groups of flags that several commands share."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from daskmeans.cli.errors import report_problems


@dataclasses.dataclass(frozen=True, kw_only=True)
class DebugOptions:
    traceback: Annotated[bool, typer.Option("--traceback", help="Show the traceback of an error.")] = False


def add_command(application: typer.Typer, name: str, function: Callable[..., None]) -> None:
    """Add `function` as a command. A parameter annotated with a dataclass becomes one flag per field."""
    declared = inspect.signature(function).parameters
    groups: dict[str, Any] = {
        key: parameter.annotation
        for key, parameter in declared.items()
        if dataclasses.is_dataclass(parameter.annotation)
    }
    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for key in declared
        for parameter in (inspect.signature(groups[key]).parameters.values() if key in groups else [declared[key]])
    ]
    parameters += inspect.signature(DebugOptions).parameters.values()
    parameters.append(inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context))

    def run_command(context: typer.Context, traceback: bool, **values: Any) -> None:
        if context.args:
            from daskmeans.io.redaction import redact_urls

            argument = redact_urls(context.args[0])
            context.fail(f"Extra argument {argument!r}. For several files, pass one glob in quotes: 'part-*.h5'.")
        usage_error = None
        with report_problems(show_traceback=traceback):
            options = {
                key: group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
                for key, group in groups.items()
            }
            try:
                function(**values, **options)
            except typer.BadParameter as error:
                usage_error = error.message
        if usage_error is not None:
            context.fail(usage_error)

    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    application.command(name, help=function.__doc__, context_settings={"allow_extra_args": True})(run_command)
