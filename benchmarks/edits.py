"""Mutates the source of models, and holds the verdict of `compare` to whether real outputs and gradients differ.

    python benchmarks/edits.py [SEED] [EDITS] [MODEL...]

An edit is drawn from the lines that run. It is dropped if it changes the state dict's keys or shapes, which is never
silent, or breaks the eval pass. A third of those kept are harmless.
"""

import ast
import collections
import os
import random
import runpy
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from edited_models import sources

import dl_depth

OTHER_NAME = {
    "ReLU": "SiLU", "ReLU6": "ReLU", "GELU": "ReLU", "SiLU": "Hardswish", "Hardswish": "SiLU", "relu": "silu",
    "silu": "gelu", "Hardsigmoid": "Sigmoid", "sigmoid": "tanh", "tanh": "sigmoid", "cos": "sin", "mean": "amax",
    "sum": "mean", "MaxPool2d": "AvgPool2d", "AvgPool2d": "MaxPool2d", "AdaptiveAvgPool2d": "AdaptiveMaxPool2d",
    "Dropout": "AlphaDropout", "softmax": "log_softmax", "tril": "triu", "randn_like": "rand_like", "view": "reshape",
    "contiguous": "clone",
}  # fmt: skip
OTHER_OPERATOR = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult}
# Statements to put after an assignment to `x`, by their kind.
AFTERWARDS = {
    "detach": "x = x.detach()",
    "detach in training": "x = x.detach() if self.training else x",
    "scale": "x = x * 1.01",
    "flip": "x = x.flip(-1)",
    "transpose": "x = x.transpose(-1, -2)",
    "noise in training": "x = x + 0.1 * torch.randn_like(x) if self.training else x",
    "dropout": "x = torch.nn.functional.dropout(x, 0.2, self.training)",
    "hook": "x.requires_grad and x.register_hook(lambda gradient: gradient * 0.5)",
    "logging hook": "x.requires_grad and x.register_hook(lambda gradient: gradient.norm() is None or None)",
    "copy": "x = x.clone()",
    "same shape": "x = x.flatten().view(x.shape)",
    "assertion": "assert not x.isnan().any()",
    "statistic": "self.seen = x.detach().abs().mean()",
}


def code(node):
    return ast.unparse(node)


def variants(node, function):
    """Each kind of edit to this node, with the code that takes its place."""
    in_forward = function.name != "__init__"
    if isinstance(node, ast.Constant) and type(node.value) in (bool, int, float):
        value = node.value
        other = {bool: not value, int: value + 1, float: value * 1.5 or 0.2}[type(value)]
        yield f"another {type(value).__name__}", repr(other)
    elif isinstance(node, ast.Attribute) and node.attr in OTHER_NAME:
        yield "another function", f"({code(node.value)}).{OTHER_NAME[node.attr]}"
    elif isinstance(node, ast.Attribute) and code(node) == "self.training":
        yield from (("another mode", mode) for mode in ("True", "False"))
    elif isinstance(node, ast.BinOp) and type(node.op) in OTHER_OPERATOR:
        yield "another operator", code(ast.BinOp(node.left, OTHER_OPERATOR[type(node.op)](), node.right))
        yield "operands swapped", code(ast.BinOp(node.right, node.op, node.left))
        yield from (("an operand dropped", code(side)) for side in (node.left, node.right))
    elif isinstance(node, ast.AugAssign):
        yield "out of place", f"{code(node.target)} = {code(ast.BinOp(node.target, node.op, node.value))}"
        yield "a statement dropped", "pass"
    elif isinstance(node, ast.Assign) and code(node.targets[0]).startswith("self.") and not in_forward:
        yield "frozen", f"{code(node)}; {code(node.targets[0])}.requires_grad_(False)"
        yield "an unused setting", f"{code(node)}; self.drop_rate_ = 0.3"
    elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name) and in_forward:
        yield "a statement dropped", "pass"
        for kind, statement in AFTERWARDS.items():
            renamed = ast.parse(statement)
            for name in (it for it in ast.walk(renamed) if isinstance(it, ast.Name) and it.id == "x"):
                name.id = node.targets[0].id
            yield kind, f"{code(node)}; {code(renamed)}"
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and in_forward:
        own = {it.id for it in ast.walk(function) if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store)}
        yield from (("another variable", name) for name in sorted(own - {node.id}) if node.id in own)
    if isinstance(node, ast.Call) and code(node.func).startswith("self.") and len(node.args) == 1:
        yield "a layer skipped", code(node.args[0])
        called = {code(it.func) for it in ast.walk(function) if isinstance(it, ast.Call)} - {code(node.func)}
        yield from (("another layer", f"{it}({code(node.args[0])})") for it in sorted(called) if it[:5] == "self.")


def edits_of(source, lines):
    """By kind, where each edit is and what it puts there."""
    found = collections.defaultdict(list)
    for function in (it for it in ast.walk(ast.parse(source)) if isinstance(it, ast.FunctionDef)):
        for node in (it for statement in function.body for it in ast.walk(statement)):
            if getattr(node, "lineno", None) in lines:
                for kind, text in variants(node, function):
                    found[kind].append((node, text if isinstance(node, ast.stmt) else f"({text})"))
    return found


def applied(source, node, text):
    lines = source.encode().splitlines(keepends=True)
    before = b"".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
    after = lines[node.end_lineno - 1][node.end_col_offset :] + b"".join(lines[node.end_lineno :])
    return before.decode() + text + after.decode()


def results(file, shape):
    """The state dict's shapes; and in float64, on weights drawn by name, outputs, gradients and statistics."""
    torch.set_default_dtype(torch.float64)
    try:
        model, found = runpy.run_path(file)["build"](), []
        for is_training, seed in ((False, 0), (True, 1), (True, 2), (True, 3)):
            torch.manual_seed(seed)
            for name, tensor in sorted(model.state_dict(keep_vars=True).items()):
                if isinstance(tensor, torch.nn.Parameter) or "running_" in name:
                    drawn = torch.randn(tensor.shape) / tensor[0].numel() ** 0.5
                    tensor.data = drawn.abs() + 0.5 if name.endswith("_var") else drawn
            model.train(is_training).zero_grad()
            try:
                outputs = model(torch.randn(shape))
            except Exception:
                if not is_training:
                    raise
                return {}, None
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            weights = torch.Generator().manual_seed(0)
            loss = sum((it * torch.randn(it.shape, generator=weights)).sum() for it in outputs)
            try:
                loss.backward()
            except RuntimeError:
                return {}, None
            found += [*outputs, *(torch.zeros_like(it) if it.grad is None else it.grad for it in model.parameters())]
            found += [buffer.clone() for name, buffer in model.named_buffers() if "running_" in name]
        return {key: item.shape for key, item in model.state_dict().items()}, found
    finally:
        torch.set_default_dtype(torch.float32)


def differ(first, second):
    scale = max(float(it.abs().max()) for it in first)
    pairs = zip(first, second, strict=False)
    return len(first) != len(second) or not all(
        a.shape == b.shape and torch.allclose(a, b, rtol=1e-9, atol=1e-12 * scale) for a, b in pairs
    )


def lines_run(work, file):
    lines = set()

    def note(frame, event, _):
        lines.update([frame.f_lineno] * (event == "line"))
        return note if frame.f_code.co_filename == file and frame.f_code.co_name != "<module>" else None

    sys.settrace(note)
    try:
        return work(), lines
    finally:
        sys.settrace(None)


def trials(name, source, shape, count, draws):
    """For each edit, whether it is harmful, whether the verdict says so, and what it was."""
    Path("before.py").write_text(source)
    (keys, truth), lines = lines_run(lambda: results("before.py", shape), "before.py")
    edits, wanted = edits_of(source, lines), {False: count // 3, True: count - count // 3}
    while any(wanted.values()) and (kinds := sorted(kind for kind in edits if edits[kind])):
        kind = draws.choice(kinds)
        node, text = edits[kind].pop(draws.randrange(len(edits[kind])))
        Path("after.py").write_text(applied(source, node, text))
        try:
            own_keys, own = results("after.py", shape)
        except Exception:
            continue
        is_harmful = own is None or differ(truth, own)
        if (own is None or own_keys == keys) and wanted[is_harmful]:
            wanted[is_harmful] -= 1
            try:
                found = dl_depth.compare(["before.py:build", "after.py:build"], [shape])
                is_caught, said = found.existing_weights != "same", [change.detail for change in found.changes[:2]]
                said.append(found.run.detail)
            except dl_depth.DlDepthError as error:
                is_caught, said = True, [str(error)]
            yield is_harmful, is_caught, f"{name}:{node.lineno}, {kind}: `{code(node)[:60]}` to `{text[-90:]}` {said}"


def main(seed=0, total=500, *names):
    chosen = [own for own in sources() if own[0] in names or not names]
    counts = collections.Counter()
    for name, source, shape in chosen:
        for is_harmful, is_caught, what in trials(
            name, source, shape, -(-int(total) // len(chosen)), random.Random(f"{seed} {name}")
        ):
            counts[is_harmful, is_caught] += 1
            if is_harmful != is_caught:
                print("False pass:" if is_harmful else "False alarm:", what, flush=True)
    passes, alarms = counts[True, False], counts[False, True]
    harmful, harmless = passes + counts[True, True], alarms + counts[False, False]
    print(f"{len(chosen)} models. False passes: {passes} of {harmful}. False alarms: {alarms} of {harmless}.")
    return passes > 0 or alarms > 0.05 * harmless


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.dont_write_bytecode = True
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        sys.exit(main(*sys.argv[1:]))
