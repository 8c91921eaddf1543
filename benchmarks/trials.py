"""Holds the gate's verdict on two versions of a model to the truth, for replay.py and upgrades.py.

The truth comes from plain PyTorch, in processes that never import dldepth:

    incompatible   the old state dict does not load into the new model
    changed        it loads, but an output, a gradient or an updated buffer differs by more than rounding
    harmless       it loads, and all of those agree, in eval mode and in training

It knows only what its inputs reach, so a false alarm may be a clamp whose bound has moved. And it holds both models to
the same seeds, so one more random number drawn before a dropout is a change. Read a disagreement before you count it.
"""

import collections
import concurrent.futures
import contextlib
import copy
import dataclasses
import gc
import hashlib
import importlib
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import yaml

RULES = ["lost_shortcut", "cut_off_layer", "changed_outputs", "silent_change", "incompatible_weights"]
TRUTHS = ["harmless", "changed", "incompatible"]
VERDICTS = ["passed", "failed", "not judged"]
PASSES = {"eval": False, "first training step": True, "second training step": True, "eval after training": False}
ROUNDING = {"float64": 1e-9, "float64 with float32 buffers": 1e-6, "float32": 1e-4}  # of a tensor's largest element
TOKENS = 16  # integer inputs are drawn below this
# What torch and dldepth import only once they need it, which would then be in every step.
LATE_IN_TORCH = ["torch._dynamo", "torch.fx.experimental.symbolic_shapes"]
LATE_IN_DLDEPTH = ["dl_depth.features.gate.checking", "dl_depth.features.gate.view", "dl_depth.output.rendering"]


# Steps, each in a process of its own


class StepError(Exception):
    """A step raised, crashed or ran out of time."""


class Runner:
    """A process that imports slow modules once, and then forks a child for each step."""

    def __init__(self, modules, paths, seconds):
        self.seconds = seconds
        self.pool = concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("fork"), initializer=import_ahead, initargs=(modules, paths)
        )

    def run(self, folder, function, *arguments):
        """Returns what the function returns when it is called in the folder. That must be fit for JSON."""
        return self.pool.submit(call_in_child, self.seconds, folder, function, arguments).result()

    def close(self):
        self.pool.shutdown()


def import_ahead(modules, paths):
    """Imports each `module` or `module:name`, looking in `paths` first."""
    sys.path[:0] = [str(path) for path in paths]
    torch.set_num_threads(1)
    gc.disable()  # a collection in a child would copy every page of the parent
    for reference in [*LATE_IN_TORCH, *modules]:
        module, _, name = reference.partition(":")
        imported = importlib.import_module(module)
        if name:
            getattr(imported, name)


def call_in_child(seconds, folder, function, arguments):
    """Returns the result of a call in a forked child, whose printing is dropped. Raises StepError if there is none."""
    with tempfile.TemporaryFile("w+") as answer:
        child = os.fork()
        if child == 0:
            try:
                signal.alarm(seconds)
                nowhere = os.open(os.devnull, os.O_RDWR)
                for stream in (0, 1, 2):
                    os.dup2(nowhere, stream)
                os.chdir(folder)
                answer.write(json.dumps({"result": function(*arguments)}))
            except StepError as error:
                answer.write(json.dumps({"error": str(error)}))
            except BaseException:
                answer.write(json.dumps({"error": traceback.format_exc()}))
            finally:
                answer.flush()
                os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code == -signal.SIGALRM:
            raise StepError(f"It took more than {seconds} s.")
        if code != 0:
            raise StepError(f"Its process ended with code {code}.")
        answer.seek(0)
        outcome = json.load(answer)
    if "error" in outcome:
        raise StepError(outcome["error"])
    return outcome["result"]


# From the description of a model to an entry of dldepth.yaml


def is_object(value):
    return isinstance(value, dict) and "call" in value


def call_source(reference, args, modules):
    """Returns the source of a call of `module:name`, and adds the modules that it needs to `modules`."""
    module, name = reference.split(":")
    modules.add(module)
    keywords = []
    for key, value in args.items():
        source = call_source(value["call"], value.get("args", {}), modules) if is_object(value) else repr(value)
        keywords.append(f"{key}={source}")
    return f"{module}.{name}({', '.join(keywords)})"


def split_args(entry):
    """Returns the entry's arguments for the constructor, and those for `forward`."""
    args = entry.get("args", {})
    for_constructor = {key: value for key, value in args.items() if not key.startswith("forward.")}
    for_forward = {key.removeprefix("forward."): value for key, value in args.items() if key.startswith("forward.")}
    return for_constructor, for_forward


def make_entries(models, folder):
    """Returns an entry of dldepth.yaml for each model. One with objects among its arguments gets a factory file."""
    entries = []
    for index, model in enumerate(models):
        for_constructor, for_forward = split_args(model)
        if not any(map(is_object, for_constructor.values())):
            entries.append(model)
            continue
        modules = set()
        call = call_source(model["model"], for_constructor, modules)
        imports = "".join(f"import {module}\n" for module in sorted(modules))
        file = f"replayed_model_{index}.py"
        (folder / file).write_text(f"{imports}\n\ndef build():\n    return {call}\n")
        args = {f"forward.{key}": value for key, value in for_forward.items()}
        entries.append(model | {"model": f"{file}:build", "args": args})
    return entries


# The truth


@contextlib.contextmanager
def computing_in(precision):
    """Makes models build and run in this precision. float64 then also stands in where their code names float32.

    Many models cast to float32 around a softmax or a norm, and that rounding would hide a change of epsilon.
    """
    if precision == "float32":
        yield
        return
    torch.set_default_dtype(torch.float64)
    try:
        with (
            mock.patch.multiple(torch, float32=torch.float64, float=torch.float64, FloatTensor=torch.DoubleTensor),
            mock.patch.object(torch.Tensor, "float", torch.Tensor.double),
        ):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def build(entry, seed):
    """Returns the entry's model with its own initialisation."""
    source, name = entry["model"].split(":")
    args = copy.deepcopy(split_args(entry)[0])
    factory = importlib.import_module(source.removesuffix(".py").replace("/", "."))
    seed_all(seed)
    if source == "timm":
        return factory.create_model(name, **args)
    for attribute in name.split("."):
        factory = getattr(factory, attribute)
    return factory(**args)


def draw_inputs(entry):
    """Returns random inputs for the entry's `[NAME=]SHAPE[:DTYPE]`, by name or else by position."""
    inputs = {}
    for position, text in enumerate(entry["input"]):
        name, _, text = text.rpartition("=")
        sizes, _, dtype = text.partition(":")
        shape = [int(size) for size in sizes.split("x")]
        if dtype.startswith("int"):
            inputs[name or position] = torch.randint(TOKENS, shape, dtype=getattr(torch, dtype))
        else:
            inputs[name or position] = torch.randn(shape, requires_grad=True)
    return inputs


def tensors_in(value, path="output"):
    """Returns the tensors and numbers in what a model returned, by their paths."""
    if isinstance(value, torch.Tensor):
        return {path: value}
    if isinstance(value, (int, float)):
        return {path: torch.tensor(value)}
    if isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, (tuple, list)):
        items = enumerate(value)
    elif dataclasses.is_dataclass(value) or isinstance(value, torch.distributions.Distribution):
        items = vars(value).items()
    else:
        items = []
    found = {}
    for key, item in items:
        found |= tensors_in(item, f"{path}.{key}")
    return found


def snapshot(tensor):
    return tensor.detach().to_dense().clone()


def saved_buffers(model):
    """Returns copies of the buffers that are in the state dict."""
    saved = model.state_dict()
    return {name: snapshot(buffer) for name, buffer in model.named_buffers(remove_duplicate=False) if name in saved}


def has_float32_buffer(model):
    """Returns whether a buffer is float32, as one can be in a run in float64 if its dtype is a default argument."""
    return any(buffer.dtype == torch.float32 for buffer in model.buffers())


def is_equal(first, second):
    return first.shape == second.shape and bool((first == second).all())


def run_forward(model, entry, is_training, seed):
    """Returns the inputs and the outputs of one forward pass."""
    model.train(is_training)
    seed_all(seed)
    inputs = draw_inputs(entry)
    positional = [tensor.clone() for key, tensor in inputs.items() if isinstance(key, int)]
    named = {key: tensor.clone() for key, tensor in inputs.items() if isinstance(key, str)}
    return inputs, tensors_in(model(*positional, **named, **split_args(entry)[1]))


def run_pass(model, entry, is_training, seed):
    """Returns the outputs, the gradients of a random projection of them, and what was added to each buffer."""
    model.zero_grad()
    buffers = saved_buffers(model)
    inputs, outputs = run_forward(model, entry, is_training, seed)
    generator = torch.Generator().manual_seed(seed)
    loss = torch.zeros(())
    for _, output in sorted(outputs.items()):
        direction = torch.randn(output.shape, generator=generator)
        if output.requires_grad:
            loss = loss + (output * direction).sum()
    if loss.requires_grad:
        loss.backward()

    leaves = dict(model.named_parameters(remove_duplicate=False))
    leaves |= {f"input {key}": tensor for key, tensor in inputs.items()}
    # Flat, because torch loads a weight of shape [1] into one of shape [].
    gradients = {name: leaf.grad.to_dense().flatten() for name, leaf in leaves.items() if leaf.grad is not None}
    updates = {}
    for name, buffer in saved_buffers(model).items():
        if name not in buffers or buffer.shape != buffers[name].shape:
            updates[name] = buffer
        elif not is_equal(buffer, buffers[name]):
            updates[name] = buffer.double() - buffers[name].double()
    return {
        "value": {name: snapshot(output) for name, output in outputs.items()},
        "gradient": gradients,
        "update": updates,
    }


def run_passes(model, entry):
    """Returns the results of each pass, or None for one that raised. The first must work."""
    results = {}
    for seed, (name, is_training) in enumerate(PASSES.items()):
        try:
            results[name] = run_pass(model, entry, is_training, seed)
        except Exception:
            if not results:
                raise
            results[name] = None
    return results


def make_checkpoint(entry, untouched):
    """Returns a state dict as after a little training, and the names of its buffers that are constants of the code.

    A constant is a buffer that training leaves alone, and that is the same in `untouched`, a model of another seed.
    """
    model = build(entry, seed=1)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.masked_fill_(~(parameter.abs() < 1e4), 0)  # what `torch.empty` left there
                parameter.add_(0.05 * torch.randn_like(parameter))
        with contextlib.suppress(Exception):  # a model that cannot train is still compared in eval mode
            run_forward(model, entry, is_training=True, seed=len(PASSES))
    initial = saved_buffers(untouched)
    trained = saved_buffers(model)
    constants = [name for name in initial if name in trained and is_equal(initial[name], trained[name])]
    return model.state_dict(), constants


def load_checkpoint(model, state, constants):
    """Loads the state dict strictly, but keeps the model's own constants. Returns torch's error, if there is one."""
    own = saved_buffers(model)
    try:
        model.load_state_dict(state, strict=True)
    except RuntimeError as error:
        return " ".join(str(error).split())
    for name, buffer in model.named_buffers(remove_duplicate=False):
        if name in constants and name in own and not buffer.is_sparse:
            buffer.data = own[name]
    return None


def differences(old, new):
    """Yields how far each tensor of two runs is apart, as a share of its largest element, and which tensor it is."""
    for name in PASSES:
        if old[name] is None or new[name] is None:
            if old[name] is not new[name]:
                yield float("inf"), f"{name}: only one of the models runs"
            continue
        for kind in old[name]:
            for share, key in tensor_differences(old[name][kind], new[name][kind], absent_is_zero=kind != "value"):
                yield share, f"{name}: {kind} of {key}"


def tensor_differences(old, new, absent_is_zero):
    """Yields the relative difference, and the key, for each tensor of two dicts."""
    sizes = {key: largest(tensor) for key, tensor in old.items()}
    # A gradient that cancels to zero, such as that of a bias before a norm, is all rounding.
    floor = 1e-3 * max(sizes.values(), default=0.0) if absent_is_zero else 0.0
    for key in old | new:
        first, second = old.get(key), new.get(key)
        if absent_is_zero:
            first = torch.zeros_like(second) if first is None else first
            second = torch.zeros_like(first) if second is None else second
        if first is None or second is None or first.shape != second.shape:
            yield float("inf"), key
        elif not is_equal(first, second):
            first, second = first.double(), second.double()
            gap = largest(first - second) if is_equal(first.isfinite(), second.isfinite()) else float("inf")
            yield gap / max(sizes.get(key, 0.0), largest(second), floor, 1e-300), key


def largest(tensor):
    """Returns the largest finite magnitude in the tensor."""
    return float(tensor.double().nan_to_num(0.0, 0.0, 0.0).abs().max()) if tensor.numel() else 0.0


def imported_files():
    """Returns the files of the working folder that this process has imported."""
    prefix = f"{Path.cwd()}{os.sep}"
    files = [str(getattr(module, "__dict__", {}).get("__file__")) for module in list(sys.modules.values())]
    return [file.removeprefix(prefix) for file in files if file.startswith(prefix)]


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def record_old(entries, precision, file):
    """Saves a checkpoint and a run of the first entry that works. Returns its index, and the files that it imports."""
    sys.path.insert(0, str(Path.cwd()))
    errors = []
    for index, entry in enumerate(entries):
        try:
            with computing_in(precision):
                model = build(entry, seed=0)
                state, constants = make_checkpoint(entry, model)
                if error := load_checkpoint(model, state, constants):
                    raise RuntimeError(error)
                results = run_passes(model, entry)
            if any(output.isnan().any() for output in results["eval"]["value"].values()):
                raise ValueError("an output is NaN")
        except Exception as error:
            errors.append(describe(error))
            continue
        torch.save((state, constants, results, has_float32_buffer(model)), file)
        return {"index": index, "files": imported_files(), "is_whole": all(results.values())}
    raise StepError(f"The old model does not run. {' | '.join(errors)}")


def compare_new(entries, old_index, precision, file):
    """Returns the truth about the first entry that works on the old model's inputs. The old entry is tried first."""
    state, constants, old, had_float32_buffer = torch.load(file, weights_only=False)
    sys.path.insert(0, str(Path.cwd()))
    errors = []
    for index in sorted(range(len(entries)), key=lambda index: index != old_index):
        if entries[index]["input"] != entries[old_index]["input"]:
            continue
        try:
            with computing_in(precision):
                model = build(entries[index], seed=0)
                refusal = load_checkpoint(model, state, constants)
                new = run_passes(model, entries[index])
        except Exception as error:
            errors.append(describe(error))
            continue
        found = {"index": index, "files": imported_files(), "is_whole": all(new.values())}
        if refusal:
            return found | {"truth": "incompatible", "why": refusal[:400]}
        if precision == "float64" and (had_float32_buffer or has_float32_buffer(model)):
            precision = "float64 with float32 buffers"
        gaps = list(differences(old, new))
        widest = f"all is within {max((share for share, _ in gaps), default=0.0):.1e} in {precision}"
        for share, where in gaps:
            if share > ROUNDING[precision]:
                return found | {"truth": "changed", "why": f"{where}, by {share:.1e}; {widest}"}
        return found | {"truth": "harmless", "why": widest}
    raise StepError(f"The new model does not run. {' | '.join(errors)}")


# Trials


@dataclasses.dataclass
class Trial:
    """Two versions of one model."""

    group: str  # a repository or a library
    name: str  # a commit or a model
    title: str
    models: list[dict]  # alternatives, of which each version takes the first that works
    fill: Callable[[Path, Path], None] | None = None  # writes the code into the old and the new folder
    touched: list[str] | None = None  # it counts only if the model imports one of these files
    depends_on: str = ""  # whatever else decides the truth

    def lay_out(self, folder):
        """Makes the folders `old` and `new` in the folder. Returns the entries, which are the same for both."""
        for side in ("old", "new"):
            (folder / side).mkdir(parents=True)
            entries = make_entries(self.models, folder / side)
        if self.fill:
            self.fill(folder / "old", folder / "new")
        return entries


def find_truth(trial, old_runner, new_runner):
    """Returns the truth, why, and which entry each version uses. The truth is None if the trial is of no use."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        entries = trial.lay_out(folder)
        for precision in ("float64", "float32"):
            try:
                old = old_runner.run(folder / "old", record_old, entries, precision, folder / "run.pt")
                new = new_runner.run(folder / "new", compare_new, entries, old["index"], precision, folder / "run.pt")
            except StepError as error:
                outcome = {"truth": None, "why": str(error)}
                continue
            if trial.touched is not None and not set(trial.touched) & {*old["files"], *new["files"]}:
                return {"truth": None, "why": "The model imports no file that was touched."}
            outcome = {"truth": new["truth"], "why": new["why"], "old": old["index"], "new": new["index"]}
            if old["is_whole"] and new["is_whole"]:  # or else float64 may be what broke a pass
                break
    return outcome


def cached_truth(trial, runners, cache):
    """Returns the truth from the cache, where it is put first if need be."""
    key = hashlib.sha256(json.dumps([trial.models, trial.depends_on]).encode()).hexdigest()[:8]
    file = cache / trial.group / f"{trial.name}-{key}.json"
    if not file.exists():
        truth = find_truth(trial, *runners)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(truth))
    return json.loads(file.read_text())


def run_gate(update):
    """Returns the verdict and the message of `dldepth check` in the working folder."""
    import dl_depth

    os.environ["COLUMNS"] = "120"
    result = dl_depth.check(update=update)
    errors = [model.error for model in result.models if model.error]
    if errors:
        return "not judged", "\n".join(errors)
    return "passed" if result.ok else "failed", repr(result)


def find_verdict(trial, truth, runners, rules, folder):
    """Returns the verdict and the message of the gate on the new version, with a baseline of the old one."""
    old_runner, new_runner = runners
    entries = trial.lay_out(folder)
    for side in ("old", "new"):
        entry = entries[truth[side]] | {"baseline": "baseline.json", "fail_on": rules}
        (folder / side / "dldepth.yaml").write_text(yaml.safe_dump({"models": [entry]}, sort_keys=False))
    try:
        verdict, message = old_runner.run(folder / "old", run_gate, True)
        if verdict != "passed":
            return "not judged", f"The old version does not pass `check --update`.\n{message}"
        shutil.copy(folder / "old" / "baseline.json", folder / "new")
        return new_runner.run(folder / "new", run_gate, False)
    except StepError as error:
        return "not judged", str(error)


def name_disagreement(truth, verdict):
    """Returns what is wrong with the verdict, or None if it is right."""
    if verdict == "not judged":
        return "Not judged"
    if verdict == "passed" and truth != "harmless":
        return "False pass"
    if verdict == "failed" and truth == "harmless":
        return "False alarm"
    return None


def add_options(parser):
    """Adds the options that both benchmarks have."""
    parser.add_argument("--work", type=Path, required=True, help="a folder outside the project, for the truths' cache")
    parser.add_argument("--results", type=Path, help="a folder for the gate's messages (default: WORK/results)")
    parser.add_argument("--source", type=Path, help="the source tree of the dldepth to test (default: the importable)")
    parser.add_argument("--without", action="append", default=[], choices=RULES, help="a rule to leave out")
    parser.add_argument("--only", nargs="+", metavar="PREFIX", help="only the commits or models that start so")
    parser.add_argument("--truths-only", action="store_true", help="do not run the gate")
    parser.add_argument("--seconds", type=int, default=120, help="the time limit of each step (default: 120)")


class Scoreboard:
    """Runs trials, and counts their truths and verdicts."""

    def __init__(self, options):
        self.options = options
        self.cache = options.work.resolve() / "truths"
        self.results = (options.results or options.work / "results").resolve()
        self.truths = collections.defaultdict(collections.Counter)  # by group
        self.verdicts = collections.Counter()  # by truth and verdict

    @contextlib.contextmanager
    def runners(self, modules, paths, old_paths):
        """Yields the runners of the old and the new version. Each starts on its first step."""
        new = Runner(modules, paths, self.options.seconds)
        old = Runner(modules, [*old_paths, *paths], self.options.seconds) if old_paths else new
        with contextlib.closing(new), contextlib.closing(old):
            yield old, new

    def run(self, trials, modules, old_paths=()):
        """Runs the trials. `modules` are imported ahead, and the old version looks in `old_paths` first."""
        if self.options.only:
            trials = [trial for trial in trials if trial.name.startswith(tuple(self.options.only))]
        with self.runners(modules, [], old_paths) as runners:
            truths = [cached_truth(trial, runners, self.cache) for trial in trials]
        paths = [self.options.source.resolve()] if self.options.source else []
        with self.runners([*modules, *LATE_IN_DLDEPTH], paths, old_paths) as runners:
            for trial, truth in zip(trials, truths, strict=True):
                self.truths[trial.group][truth["truth"]] += 1
                if truth["truth"] and not self.options.truths_only:
                    self.judge(trial, truth, runners)

    def judge(self, trial, truth, runners):
        """Runs the gate and keeps its message. If it is wrong, prints that, and keeps both versions as well."""
        rules = [rule for rule in RULES if rule not in self.options.without]
        folder = self.results / trial.group / trial.name
        for side in ("old", "new"):
            shutil.rmtree(folder / side, ignore_errors=True)
        verdict, message = find_verdict(trial, truth, runners, rules, folder)
        self.verdicts[truth["truth"], verdict] += 1
        heading = f"{trial.group} {trial.name} {trial.title}\n    Truth: {truth['truth']}; {truth['why']}"
        (folder / "message.txt").write_text(f"{heading}\n    Verdict: {verdict}\n\n{message}\n")
        if disagreement := name_disagreement(truth["truth"], verdict):
            print(f"{disagreement}: {heading}", flush=True)
        else:
            for side in ("old", "new"):
                shutil.rmtree(folder / side)

    def report(self):
        """Prints the tables. Returns whether all was judged, with no false pass and at most 1% of false alarms."""
        total = sum(self.truths.values(), collections.Counter())
        print()
        print_row("", ["usable", *TRUTHS, "left out"])
        for group, counts in [*self.truths.items(), ("all", total)]:
            usable = [counts[truth] for truth in TRUTHS]
            print_row(group, [sum(usable), *usable, counts[None]])
        if self.options.truths_only:
            return True

        print()
        print_row("", VERDICTS)
        for truth in TRUTHS:
            print_row(truth, [self.verdicts[truth, verdict] for verdict in VERDICTS])
        false_passes = self.verdicts["changed", "passed"] + self.verdicts["incompatible", "passed"]
        false_alarms = self.verdicts["harmless", "failed"]
        not_judged = sum(self.verdicts[truth, "not judged"] for truth in TRUTHS)
        print(f"\nFalse passes: {false_passes} of {total['changed'] + total['incompatible']}.", end=" ")
        print(f"False alarms: {false_alarms} of {total['harmless']}. Not judged: {not_judged}.")
        print(f"The messages are in {self.results}.")
        is_right = false_passes == 0 and not_judged == 0 and false_alarms <= 0.01 * total["harmless"]
        return is_right and self.verdicts.total() > 0


def print_row(label, cells):
    print(f"{label:<36}" + "".join(f"{cell:>14}" for cell in cells))
