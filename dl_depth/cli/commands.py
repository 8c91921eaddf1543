"""Gives each command the options that it shares with others, and its page of help."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, get_args

from typer.core import TyperCommand

from dl_depth.cli import options
from dl_depth.cli.printing import Printer, format_for
from dl_depth.features.profile.options import options_of
from dl_depth.support.arguments import parse_args

Command = Callable[..., None]
_WATCHING = ("profile", "shapecheck", "bottleneck", "check")


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        rest = {it.name: record for it in self.get_params(ctx) if (record := it.get_help_record(ctx))}
        arguments = " ".join(str(it.name) for it in self.params if it.param_type_name == "argument")
        eager = " ".join(str(it.name) for it in self.get_params(ctx) if it.is_eager)  # --debug and --help
        sections = {
            title: [rest.pop(name) for name in names.split() if name in rest]
            for title, names in {"Arguments:": arguments, **options.QUESTIONS, "Other:": eager}.items()
        }
        for title, records in ({"Arguments:": [], "Options:": list(rest.values())} | sections).items():
            if records:
                formatter.write(f"\n{title}\n")
                with formatter.indentation():
                    formatter.write_dl(records, col_max=22)


def command(
    declared: dict[str, Any] | None = None, defaults: Any = None, *, plots: bool = False
) -> Callable[[Command], Command]:
    """The decorated function takes a `Printer`, its arguments, and by name the `declared` options and its plan's."""

    def decorate(run: Command) -> Command:
        shared = (declared or {}) | {name: options.PLAN[name] for name in options_of(run.__name__)}
        shared |= {"format": options.FormatOption, "json": options.Json, "output": options.Output}
        shared |= {**({"plot": options.Plot} if plots else {}), "force": options.Force, "debug": options.Debug}
        shared |= {"watch": options.Watch} if run.__name__ in _WATCHING else {}

        @functools.wraps(run)
        def with_shared(
            format: Any, json: bool, output: Any, force: bool, debug: bool, plot: Any = None, **given: Any
        ) -> None:
            printer = Printer(format_for(format, json, output, run.__name__), output, plot, force)
            printer.protect(*given.values())
            given |= {"args": parse_args(given["args"])} if "args" in shared else {}
            if given.pop("watch", False):
                from dl_depth.cli.watch.loop import watch

                watch(run.__name__, printer, given)
            else:
                with printer.protecting_what_is_read():
                    run(printer, **given)

        _, *own = (it for it in inspect.signature(run).parameters.values() if it.kind is it.POSITIONAL_OR_KEYWORD)
        for name, kind in shared.items():
            default = getattr(defaults, name, False if get_args(kind)[0] is bool else None)
            own.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind))
        vars(with_shared)["__signature__"] = inspect.Signature(own)
        with_shared.__annotations__ = {parameter.name: parameter.annotation for parameter in own}
        return with_shared

    return decorate
