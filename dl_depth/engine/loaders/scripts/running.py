"""Runs a script in this process, up to the first call of its model."""

import logging
import os
import runpy
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dl_depth.engine.capture import isolation
from dl_depth.engine.capture.entry_points import methods_beside
from dl_depth.engine.capture.loaded import ScriptRecipe
from dl_depth.engine.capture.patches import patched
from dl_depth.engine.capture.skipping import deferral
from dl_depth.engine.graph.card import Hardware
from dl_depth.engine.loaders import user_code
from dl_depth.engine.loaders.file_guard import FileGuard
from dl_depth.engine.loaders.scripts import endings
from dl_depth.engine.loaders.scripts.calls import CallWatcher, Choice
from dl_depth.engine.loaders.scripts.command import Command
from dl_depth.engine.loaders.scripts.frameworks import Frameworks, release_from_trainer
from dl_depth.engine.loaders.scripts.one_process import in_one_process
from dl_depth.engine.loaders.scripts.peers import has_group
from dl_depth.engine.loaders.scripts.recipe import RecipeWatcher
from dl_depth.engine.loaders.scripts.stopping import Brake
from dl_depth.engine.loaders.scripts.terminal import NoKeyboard, Transcript
from dl_depth.engine.loaders.scripts.weights import ScriptMode
from dl_depth.support.interpreter import SCRIPT_THREAD, replaced

# Nothing is sent to a tracker, and no window waits to be closed.
_QUIET_VARIABLES = {"WANDB_MODE": "disabled", "COMET_MODE": "disabled", "MPLBACKEND": "agg"}
IDLE_SECONDS = 20
_SECONDS_FOR_OTHERS = 300  # that it may wait in silence for a download or another program
_WAITS_FOR_OTHERS = ("subprocess", "ssl", "http", "urllib3", "httpcore", "concurrent", "multiprocessing", "joblib")
_LEAST_BUSY = 0.02  # of one core
_MOST_BACKWARD_PASSES = 4  # of other models, before the chosen one is called


class ScriptRun(NamedTuple):
    """What a script had made when it called its model, and the state that the model may count on."""

    choice: Choice
    recipe: ScriptRecipe
    folders: tuple[Path, ...]  # that hold its own modules
    modules: dict[str, ModuleType]  # its own, with `__main__`
    path: list[str]
    variables: dict[str, str]  # that it has set in the environment
    set_switches: Callable[[], None]  # of torch, as it left them
    world_size: int  # of its process group, or 0 without one
    notes: list[str]
    streams: tuple[Any, ...]  # which would close ours if they were dropped


def run_to_first_call(command: Command, wanted: str | None, card: Hardware | None, files: FileGuard) -> ScriptRun:
    """Runs the command until it calls its model, or the `wanted` one. Raises, with its last lines, if it never does."""
    command.require_script()
    start = Path.cwd()
    file = command.file.resolve() if command.file else None
    folders = _folders_for(command, file)
    earlier_modules = set(sys.modules)
    earlier_variables = dict(os.environ)
    had_group = has_group()

    brake = Brake()
    recipe = RecipeWatcher()
    calls = CallWatcher(wanted, recipe, brake)
    mode = ScriptMode(card, brake)
    transcript = Transcript(sys.stderr)

    def run_script() -> None:
        try:
            with mode:
                if file:
                    runpy.run_path(str(file), run_name="__main__")
                else:
                    runpy.run_module(command.target, run_name="__main__", alter_sys=True)
            brake.end_with(SystemExit(0))
        except BaseException as error:
            brake.end_with(error)

    with ExitStack() as stack:
        stack.callback(deferral.give_up)
        stack.enter_context(user_code.isolated(folders, {}))
        stack.enter_context(_as_its_own_process(command, transcript, brake))
        stack.enter_context(files.running(command.target, command.file))
        for context in (recipe.watching(), calls.watching(), in_one_process(brake), Frameworks(recipe).adapted()):
            stack.enter_context(context)
        with mode.applied(), mode.counting_weights(), _stopping_before_training(brake, calls, wanted):
            _wait_for(threading.Thread(target=run_script, name=SCRIPT_THREAD, daemon=True), brake, transcript)
        transcript.end_line()
        choice = brake.outcome
        world_size = 0
        if has_group() and not had_group:
            world_size = torch.distributed.get_world_size()
            torch.distributed.destroy_process_group()
        if not isinstance(choice, Choice):
            os.chdir(start)
            if brake.has_stopped_a_child() and not isinstance(choice, KeyboardInterrupt):
                choice = endings.RunsElsewhere()
            raise endings.explain(choice, command, wanted, transcript.last_lines())
        release_from_trainer(choice.call.module)
        call = choice.call
        methods = tuple(methods_beside(call.module, call.method or "forward"))
        return ScriptRun(
            choice,
            ScriptRecipe(call.amp, recipe.describe_optimizer(call.module), call.has_gradients, methods),
            folders,
            user_code.users_modules(folders, earlier_modules) | {"__main__": sys.modules["__main__"]},
            sys.path.copy(),
            dict(os.environ.items() - earlier_variables.items()),
            isolation.saved_switches(),
            world_size,
            files.notes.copy(),
            (sys.stdout, sys.stderr),
        )


def _folders_for(command: Command, file: Path | None) -> tuple[Path, ...]:
    """Returns the folders that its own modules may lie in. The first is the one that Python would search first."""
    folder = Path(command.folder).resolve()
    if file is None:
        return tuple(dict.fromkeys((folder, Path.cwd())))
    return tuple(dict.fromkeys((file.parent, folder, *user_code.folders_of(file))))


@contextmanager
def _as_its_own_process(command: Command, transcript: Transcript, brake: Brake) -> Iterator[None]:
    """Gives the script its arguments, folder, environment and streams, and afterwards undoes its changes to them."""
    keyboard = NoKeyboard(lambda: brake.stop(endings.Waits(traceback.extract_stack(), is_for_keyboard=True)))
    with ExitStack() as stack:
        stack.enter_context(with_variables(_QUIET_VARIABLES | dict(command.variables)))
        stack.callback(os.chdir, Path.cwd())
        os.chdir(command.folder)
        sys.path[1:1] = filter(None, dict(command.variables).get("PYTHONPATH", "").split(os.pathsep))
        stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        stack.enter_context(_logging_restored())
        own = {"argv": [command.target, *command.arguments], "stdin": keyboard, "excepthook": sys.excepthook}
        for name, value in (own | {"stdout": transcript, "stderr": transcript}).items():
            stack.enter_context(replaced(sys, name, value))
        yield


@contextmanager
def with_variables(variables: dict[str, str]) -> Iterator[None]:
    """A context with these variables in the environment, after which the whole environment is as it was."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _logging_restored() -> Iterator[None]:
    root = logging.getLogger()
    with replaced(root, "handlers", root.handlers.copy()), replaced(root, "level", root.level):
        yield


@contextmanager
def _stopping_before_training(brake: Brake, calls: CallWatcher, wanted: str | None) -> Iterator[None]:
    """Stops a script that begins to train before it has called the model."""
    backward_passes = 0

    def stop() -> None:
        if brake.is_in_script():
            brake.stop(endings.Trains(calls.models_in_reach()))

    def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        # Without gradients, the step is yet to call the model, as under Lightning.
        if any(weight.grad is not None for group in optimizer.param_groups for weight in group["params"]):
            stop()

    def counting(backward: Callable[..., None]) -> Callable[..., None]:
        def count_and_run(*args: Any, **kwargs: Any) -> None:
            nonlocal backward_passes
            backward_passes += 1
            if not wanted or backward_passes > _MOST_BACKWARD_PASSES:
                stop()
            backward(*args, **kwargs)

        return count_and_run

    with register_optimizer_step_pre_hook(before_step), patched({"torch.autograd.backward": counting}):
        yield


def _wait_for(thread: threading.Thread, brake: Brake, transcript: Transcript) -> None:
    """Starts the script's thread, and returns once that has an outcome. One that stays idle is given up."""
    thread.start()
    last_busy = time.monotonic()
    try:
        while True:
            used = time.process_time()
            if brake.has_ended.wait(1):
                return
            if brake.has_stopped_a_child():
                brake.end_with(endings.RunsElsewhere())
            now = time.monotonic()
            if time.process_time() - used > _LEAST_BUSY:
                last_busy = now
            if now - last_busy < IDLE_SECONDS:
                continue
            frames = list(traceback.walk_stack(sys._current_frames().get(thread.ident or 0)))
            is_for_others = any(_waits_for_others(frame) for frame, _ in frames)
            if not is_for_others or now - max(last_busy, transcript.last_written) > _SECONDS_FOR_OTHERS:
                brake.end_with(endings.Waits(traceback.StackSummary.extract(reversed(frames))))
    finally:
        brake.end_with(KeyboardInterrupt())
        if isinstance(brake.outcome, BaseException):
            thread.join(0.1)
        if thread in brake.threads():
            brake.stop_later(thread)


def _waits_for_others(frame: Any) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in _WAITS_FOR_OTHERS or frame.f_code.co_name == "check_and_start"
