"""The `dldepth` program: its commands, and how it starts and ends."""

import atexit
import gc
import os
import sys
import threading
from typing import Annotated

import typer

import dl_depth
from dl_depth.cli import options
from dl_depth.cli.commands import GroupedHelp
from dl_depth.cli.lookup import command_named
from dl_depth.cli.printing import keep_stdout_for_results, tell_error
from dl_depth.support.interpreter import SCRIPT_THREAD, with_stack_room

_COMMANDS = "profile compare bottleneck shapecheck check gradients train calibrate models schema"
app = typer.Typer(
    name="dldepth",
    no_args_is_help=True,
    rich_markup_mode=None,  # rich's help page takes longer to import than the rest of the program
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name in _COMMANDS.split():
    command = command_named(name)
    app.command(cls=GroupedHelp, short_help=command.__doc__)(command)  # or click would cut it short


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"dldepth {dl_depth.__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
    debug: options.Debug = False,
) -> None:
    """An architecture profiler for PyTorch. Start with: dldepth profile resnet50

    Exit codes: 0 fine; 1 a limit is broken or a shape problem was found; 2 could not evaluate.
    """


def main(arguments: list[str] | None = None) -> int:
    """Runs one command, and returns its exit code."""
    try:
        app(arguments, prog_name="dldepth")
    except SystemExit as exit:
        return int(exit.code or 0)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        tell_error(error, arguments)
        return 2
    return 0


def run() -> None:
    """Runs the command line as a program, and exits the process with the command's code."""
    # Importing torch, and a long pass, make millions of objects that are never freed. Collecting would be a fifth of
    # the run.
    gc.set_threshold(10_000_000)
    keep_stdout_for_results()
    code = with_stack_room(main)
    gc.freeze()
    if any(thread.name == SCRIPT_THREAD for thread in threading.enumerate()):
        _exit_beside_a_script(code)
    sys.exit(code)


def _exit_beside_a_script(code: int) -> None:
    """Exits without the clean-up of compiled libraries. HDF5's crashes while the thread that loaded it is stopped."""
    threading.excepthook = lambda _: None  # the script's other threads fail as their queues are closed
    atexit._run_exitfuncs()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    os._exit(code)
