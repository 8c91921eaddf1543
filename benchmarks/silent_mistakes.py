"""Puts each of the ten mistakes that run into correct models, and counts how many shapecheck finds.

    python benchmarks/silent_mistakes.py [--seed 0] [--count 12] [KIND ...]

The seed draws `count` edits of each kind: a spelling, a model and a place in it. An edit counts only if plain PyTorch
shows that it is that mistake. It is found if shapecheck reports one mistake, of that kind, at the edited line. The run
fails below 95%, or if a model gets an alarm before it is edited.
"""

import argparse
import ast
import gc
import os
import random
import re
import sys
import tempfile
import types
import weakref
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

import edited_models
import torch

import dl_depth

MORE_MODELS = {
    "gpt": ("""
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(24), nn.Linear(24, 72), nn.Linear(24, 24)
        self.attention = nn.MultiheadAttention(24, 3, batch_first=True)
        self.up, self.act, self.down = nn.Linear(24, 48), nn.GELU(), nn.Linear(48, 24)

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        q = q.view(batch, length, 3, 8).transpose(1, 2)
        k = k.view(batch, length, 3, 8).transpose(1, 2)
        v = v.view(batch, length, 3, 8).transpose(1, 2)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=0.1 if self.training else 0.0)
        y = y.transpose(1, 2).reshape(batch, length, width)
        x = x + self.out(y)
        later = torch.full((length, length), -math.inf, device=x.device).triu(1)
        x = x + self.attention(x, x, x, attn_mask=later)[0]
        h = self.up(x)
        h = self.act(h)
        return x + self.down(h)

class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.places, self.head = nn.Linear(5, 24), nn.Embedding(32, 24), nn.Linear(24, 11)
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        x = self.embed(x) + self.places(torch.arange(x.size(1), device=x.device))
        for block in self.blocks:
            x = block(x)
        return self.head(x)

def build():
    return GPT()
""", (2, 10, 5)),
    "tcn": ("""
class TCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(5, 12, 3), nn.Conv1d(12, 12, 3, padding=4, dilation=2)
        self.rnn = nn.LSTM(12, 12, batch_first=True)
        self.head = nn.Linear(12, 7)

    def forward(self, x):
        x = x.transpose(1, 2)
        x = self.first(F.pad(x, (2, 0)))
        x = torch.relu(x)
        x = x + self.second(x)[..., :-4]
        x = x.permute(0, 2, 1)
        x = x + self.rnn(x)[0]
        x = F.dropout(x, 0.2, self.training)
        return self.head(x)

def build():
    return TCN()
""", (2, 15, 5)),
}  # fmt: skip
CAUSAL = ("decoder", "gpt", "tcn")  # along the second axis of their input and output

# Lines to put after one that assigns a tensor. X is its name, and T its axis of time. What precedes " | " goes into
# __init__.
INSERTED = {
    "samples_mix": [
        "X = X - X.mean(0)", "X = X.softmax(0)", "X = X / (1 + X.std())", "X = F.normalize(X, dim=0)",
        "X = (X - X.min()) / (X.max() - X.min())", "X = X + X.roll(1, 0)", "X = X.cumsum(0)",
        "X = F.batch_norm(X, None, None, training=True)", "X = F.layer_norm(X, X.shape)",
        "X = X * X.sum(dim=0, keepdim=True).sigmoid()",
    ],
    "sees_future": [
        "X = X - X.mean(T, keepdim=True)", "X = X + X.flip(T)", "X = X + X.roll(-1, T)", "X = X.softmax(T)",
        "X = X * X.amax(T, keepdim=True).sigmoid()", "X = F.normalize(X, dim=T)", "X = F.layer_norm(X, X.shape[1:])",
        "X = F.instance_norm(X.movedim(T, -1)).movedim(-1, T)",
        "X = F.avg_pool1d(X.movedim(T, -1), 3, 1, 1).movedim(-1, T)",
    ],
    "unregistered": [
        "self.more = [nn.PReLU()] | X = self.more[0](X)", "self.more = {'act': nn.PReLU()} | X = self.more['act'](X)",
        "self.gains = (nn.Parameter(torch.ones(1)),) | X = X * self.gains[0]", "X = nn.PReLU().to(X.device)(X)",
        "X = X * nn.Parameter(torch.ones(1, device=X.device))",
        "self.gain = torch.ones((), requires_grad=True) | X = X * self.gain",
        "self.gain = nn.Parameter(torch.ones(())).double() | X = X * self.gain",
    ],
    "no_gradient": [
        "X = X.detach()", "X = X.data", "X = torch.tensor(X)", "X = (X * 64).round() / 64", "X = X.clone().detach()",
        "X = torch.from_numpy(X.detach().cpu().numpy()).to(X.device)", "with torch.no_grad(): X = X * 2",
        "X = torch.sign(X)", "X = (X * 64).long().float() / 64", "X = (X > 0.1).float()",
    ],
    "random_in_eval": [
        "X = F.dropout(X, 0.3)", "X = nn.Dropout(0.3)(X)", "X = F.dropout(X, p=0.3, training=True)",
        "X = X * (torch.rand_like(X) > 0.3) / 0.7", "X = X * torch.empty_like(X).bernoulli_(0.7)",
        "self.drops = [nn.Dropout(0.3)] | X = self.drops[0](X)", "X = F.dropout2d(X, 0.5)",
        "X = X * torch.bernoulli(torch.full_like(X, 0.7))", "X = X.masked_fill(torch.rand_like(X) < 0.3, 0)",
    ],
    "discarded": [
        "F.gelu(X)", "X.clamp(-0.1, 0.1)", "X.masked_fill(X < 0.1, 0)", "unused = torch.tanh(X)", "X.softmax(-1)",
        "self.act2 = nn.PReLU() | self.act2(X)", "F.layer_norm(X, X.shape[-1:])", "F.dropout(X, 0.3, self.training)",
        "F.normalize(X, dim=-1)",
    ],
    "device": [
        "X = X + torch.zeros(X.shape)", "X = X * torch.ones(X.size(-1))", "X = X + torch.arange(X.size(-1)) / 100",
        "self.shift = torch.zeros(1) | X = X + self.shift", "X = X * torch.tensor([0.5])",
        "X = torch.where(torch.ones(X.shape, dtype=torch.bool), X, 0)", "X = X * torch.FloatTensor([2.0])",
        "X = X + torch.linspace(0, 1, X.size(-1)).to(X.dtype)", "X = X * torch.from_numpy(torch.ones(1).numpy())",
        "self.tables = [torch.ones(1)] | X = X * self.tables[0]",
    ],
    "kept_graph": [
        "self.seen = [] | self.seen.append(X)", "self.total = 0 | self.total = self.total + X.mean()",
        "self.total = 0 | self.total += X.abs().sum()", "self.log = {} | self.log[len(self.log)] = X.norm()",
        "self.register_buffer('ema', torch.zeros(())) | self.ema = 0.9 * self.ema + 0.1 * X.mean()",
        "self.register_buffer('ema', torch.zeros(())) | self.ema.mul_(0.9).add_(X.mean())",
        "self.stats = {'means': []} | self.stats['means'].append(X.mean())",
    ],
}  # fmt: skip
# A pattern, what replaces it, and words on the line to be named if that is not the edited one.
REPLACED = {
    "samples_mix": [
        (r"(LSTM\(12, 12), batch_first=True", r"\1", "self.rnn(x)"),
        (r"batch_first=True, dropout=0.2", "dropout=0.2", "self.rnn(x)"),
        (r"\* 0.5, dim=1\)", "* 0.5, dim=0)", None),
    ],
    "sees_future": [
        (r"is_causal=True", "is_causal=False", None), (r", attn_mask=later", "", None),
        (r"\(2, 0\)", "(1, 1)", None), (r":-4\]", "2:-2]", None), (r"softmax\(dim=-1\)", "softmax(dim=-2)", None),
        (r"diagonal=0", "diagonal=1", "masked_fill"), (r"triu\(1\)", "triu(2)", "attn_mask=later"),
        (r"LSTM\(12, 12,", "LSTM(12, 6, bidirectional=True,", "self.rnn(x)"),
    ],
    "random_in_eval": [
        (r"(F.dropout\w*\(.*), self.training\)", r"\1)", None), (r" if self.training else 0.0", "", None),
    ],
    "discarded": [(r"(?m)^( +)(\w+) = ((self|F|torch)\.\w+\(\2\))$", r"\1\3", None)],
    "device": [(r", device=x.device", "", None)],
}  # fmt: skip
# A correct loss and a wrong one. S stands for the scores, and Y for the labels.
LOSSES = [
    ("F.cross_entropy(S, Y)", "F.cross_entropy(S.softmax(-1), Y)"),
    ("nn.CrossEntropyLoss()(S, Y)", "nn.CrossEntropyLoss()(nn.Softmax(dim=1)(S), Y)"),
    ("F.cross_entropy(S, Y, label_smoothing=0.1)", "F.cross_entropy(F.softmax(S, 1), Y, label_smoothing=0.1)"),
    ("F.cross_entropy(S, Y)", "F.cross_entropy(torch.sigmoid(S), Y)"),
    ("F.cross_entropy(S, H)", "F.cross_entropy(S.softmax(1), H)"),
    ("F.cross_entropy(S / 2, Y)", "F.cross_entropy(S.softmax(1) / 2, Y)"),
    ("F.nll_loss(S.log_softmax(1), Y)", "F.nll_loss(S.softmax(1), Y)"),
    ("nn.NLLLoss()(S.log_softmax(1), Y)", "nn.NLLLoss()(S, Y)"),
    ("F.binary_cross_entropy_with_logits(S, H)", "F.binary_cross_entropy_with_logits(S.sigmoid(), H)"),
    ("nn.BCEWithLogitsLoss()(S[:, 0], H[:, 0])", "nn.BCEWithLogitsLoss()(S.sigmoid()[:, 0], H[:, 0])"),
    ("F.kl_div(S.log_softmax(1), H, reduction='sum')", "F.kl_div(S.softmax(1), H, reduction='sum')"),
]
WITH_LOSS = """
class Trained(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = build_scores()

    def forward(self, x):
        S = self.model(x).flatten(0, -2)
        Y = torch.zeros(len(S), dtype=torch.int64, device=x.device)
        H = F.one_hot(Y, S.size(1)).float()
        return LOSS

build_scores, build = build, Trained
"""
KINDS = [*INSERTED, "scrambled", "loss_input"]


class Edit(NamedTuple):
    """A model before and after an edit, and the line that is to be named."""

    model: str
    before: str
    after: str
    line: int


@cache
def models():
    """Returns each correct model's source and the shape of its input, by its name."""
    found = {name: (source, shape) for name, source, shape in edited_models.sources()}
    found |= MORE_MODELS
    source, shape = found["decoder"]  # which has only ever run on a CPU
    found["decoder"] = source.replace("torch.arange(12)", "torch.arange(12, device=x.device)"), shape
    return {name: (edited_models.HEADER + source, shape) for name, (source, shape) in found.items()}


# Plain PyTorch


def built(source, **names):
    """Returns the model in eval mode, with no weight at zero. Edits that add no weights leave the others the same."""
    module = sys.modules["edited"] = types.ModuleType("edited")
    vars(module).update(names)
    exec(source if isinstance(source, types.CodeType) else compile(source, "edited", "exec"), vars(module))
    torch.manual_seed(0)
    model = module.build().eval()
    for weight in model.parameters():
        if not weight.any():
            weight.data.normal_(0, 0.1)
    return model


def sample(shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def first_output(model, x):
    result = model(x)
    return result[0] if isinstance(result, tuple) else result


def differ(one, other):
    return bool((one - other).abs().max() > 1e-3 * one.abs().max())


def reads_others(model, x, axis):
    """Whether a change to the last position along an axis moves the others, or for samples a change to the first."""
    changed = x.clone()
    changed.select(axis, -1 if axis else 0).mul_(3).add_(1)
    others = (slice(None), slice(-1)) if axis else slice(1, None)
    return differ(first_output(model, x)[others], first_output(model, changed)[others])


def leaves_with_gradients(model, x):
    """Returns the tensors that a backward pass in training mode gives a gradient other than zero."""
    result = model.train()(x)
    loss = sum(part.sin().sum() for part in (result if isinstance(result, tuple) else [result]))
    if not loss.requires_grad:
        return []
    loss.backward()
    seen, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    leaves = [node.variable for node in seen if hasattr(node, "variable")]
    return [leaf for leaf in leaves if leaf.grad is not None and leaf.grad.any()]


def keeps_its_first_input(model, x):
    """Whether the graph of the first of three passes still holds its input after the last."""
    inputs = []
    for _ in range(3):
        given = x.clone().requires_grad_()
        inputs.append(weakref.ref(given))
        model.train()(given)
    gc.collect()
    return inputs[0]() is not None


def fails_on_another_device(model, x):
    try:
        model.to("meta")(x.to("meta"))
    except RuntimeError as error:
        return "device" in str(error)
    return False


def is_mistake(kind, edit):
    """Returns whether plain PyTorch shows that the edit is a mistake of this kind."""
    x = sample(models()[edit.model][1])
    before, after = built(edit.before), built(edit.after)
    output = first_output(built(edit.after), x)
    if not output.isfinite().all():
        return False
    if kind == "samples_mix":
        return reads_others(after, x, 0)
    if kind == "sees_future":
        return reads_others(after, x, 1)
    if kind == "unregistered":
        return not set(map(id, leaves_with_gradients(after, x))) <= set(map(id, after.parameters()))
    if kind == "no_gradient":
        return len(leaves_with_gradients(after, x)) < len(leaves_with_gradients(before, x))
    if kind == "random_in_eval":
        return differ(output, first_output(after, x))
    if kind == "device":
        return fails_on_another_device(after, x)
    if kind == "kept_graph":
        return keeps_its_first_input(after, x)
    is_changed = differ(first_output(before, x), output)
    if kind == "discarded":  # a call that is added does nothing, and one that has lost its assignment is missed
        return is_changed != (edit.after.count("\n") > edit.before.count("\n"))
    return is_changed


# Edits


@cache
def places(name):
    """Returns each assignment of a tensor and each permute that runs in a model's methods, with the shapes it gives."""
    source, shape = models()[name]
    nodes, shapes = [], defaultdict(set)

    def note(number, result):
        if isinstance(result, torch.Tensor) and result.is_floating_point() and result.requires_grad:
            shapes[number].add(tuple(result.shape))
        return result

    def noted(node, expression):
        nodes.append(ast.copy_location(ast.parse(ast.unparse(node)).body[0], node))
        return ast.Call(ast.Name("note", ast.Load()), [ast.Constant(len(nodes) - 1), expression], [])

    class Noter(ast.NodeTransformer):
        def visit_Assign(self, node):
            self.generic_visit(node)
            if isinstance(node.targets[0], ast.Name):
                node.value = noted(node, node.value)
            return node

        def visit_Call(self, node):
            if not (isinstance(node.func, ast.Attribute) and node.func.attr in ("permute", "transpose")):
                return self.generic_visit(node)
            return noted(node, node)

    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.args.args and node.args.args[0].arg == "self":
            Noter().visit(node)
    built(compile(ast.fix_missing_locations(tree), "edited", "exec"), note=note)(sample(shape))
    return [(nodes[number], sorted(found)) for number, found in shapes.items()]


def inserted(name, spelling, chance):
    """Returns an edit that adds a line after one of the model's assignments."""
    source, _ = models()[name]
    assignments = [(node, shapes) for node, shapes in places(name) if isinstance(node, ast.Assign)]
    node, shapes = chance.choice(assignments)
    setup, _, statement = spelling.rpartition(" | ")
    if "T" in re.findall(r"\w+", statement):
        statement = re.sub(r"\bT\b", str(shapes[0].index(models()[name][1][1], 1)), statement)
    lines = source.splitlines()
    lines.insert(node.end_lineno, " " * node.col_offset + re.sub(r"\bX\b", node.targets[0].id, statement))
    if setup:
        start = max(number for number in range(node.lineno) if "super().__init__()" in lines[number])
        lines[start] += f"; {setup}"
    return Edit(name, source, "\n".join(lines) + "\n", node.end_lineno + 1)


def replaced(name, spelling, chance):
    """Returns an edit that replaces one match of a pattern."""
    source, _ = models()[name]
    pattern, replacement, words = spelling
    match = chance.choice(list(re.finditer(pattern, source)))
    after = source[: match.start()] + match.expand(replacement) + source[match.end() :]
    return Edit(name, source, after, after.count("\n", 0, after.index(words) if words else match.start()) + 1)


def scrambled(name, method, chance):
    """Returns an edit that puts a reshape for a permute. Those of five axes or more are for windows and shuffles."""
    source, _ = models()[name]
    permutes = [(node, shapes) for node, shapes in places(name) if isinstance(node, ast.Expr) and len(shapes[0]) < 5]
    node, shapes = chance.choice(permutes)
    operand, old = ast.unparse(node.value.func.value), ast.unparse(node.value)
    shape = f"-1, {str(shapes[0][1:])[1:-1]}" if len(shapes) == 1 else f"{old}.shape"
    lines = source.splitlines()
    line = lines[node.lineno - 1]
    lines[node.lineno - 1] = f"{line[: node.col_offset]}{operand}.{method}({shape}){line[node.end_col_offset :]}"
    return Edit(name, source, "\n".join(lines) + "\n", node.lineno)


def with_loss(name, spelling, chance):
    source = models()[name][0] + WITH_LOSS
    right, wrong = (source.replace("LOSS", loss) for loss in spelling)
    return Edit(name, right, wrong, source.count("\n", 0, source.index("LOSS")) + 1)


def draw(kind, count, chance):
    """Yields edits that are mistakes of this kind. It goes through the spellings in turn, in a random order."""
    spellings = [(inserted, spelling) for spelling in INSERTED.get(kind, ())]
    spellings += [(replaced, spelling) for spelling in REPLACED.get(kind, ())]
    if kind == "scrambled":
        spellings = [(scrambled, method) for method in ("reshape", "contiguous().view")]
    if kind == "loss_input":
        spellings = [(with_loss, spelling) for spelling in LOSSES]
    chance.shuffle(spellings)
    drawn = set()
    for turn in range(count):
        make, spelling = spellings[turn % len(spellings)]
        names = list(CAUSAL if kind == "sees_future" else models())
        for name in chance.sample(names * 3, len(names) * 3):
            try:
                edit = make(name, spelling, chance)
                is_new_mistake = edit not in drawn and is_mistake(kind, edit)
            except (IndexError, ValueError, RuntimeError, AttributeError, AssertionError):
                continue  # it has no such place, or does not run with the edit
            if is_new_mistake:
                drawn.add(edit)
                yield edit
                break


def mistakes_of(name, source):
    """Returns the kind and the line of each mistake and problem that shapecheck reports."""
    Path("edited_model.py").write_text(source)
    found = dl_depth.shapecheck("edited_model.py:build", "x".join(map(str, models()[name][1])))
    for note in found.notes:
        print(f"  {name}: {note}")
    return [(finding.kind, finding.source) for finding in (*found.mistakes, *found.problems)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", help=", ".join(KINDS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=12)
    options = parser.parse_args()
    alarms = {name: found for name, (source, _) in models().items() if (found := mistakes_of(name, source))}
    print(f"Alarms on the {len(models())} correct models: {alarms or 'none'}", flush=True)
    results = []
    for kind in options.kinds or KINDS:
        hits = []
        for edit in draw(kind, options.count, random.Random(f"{options.seed} {kind}")):
            found = mistakes_of(edit.model, edit.after)
            hits.append(found == [(kind, f"edited_model.py:{edit.line}")])
            if not hits[-1]:
                line = edit.after.splitlines()[edit.line - 1].strip()
                print(f"  missed in {edit.model}:{edit.line}, `{line}`: got {found}", flush=True)
        print(f"{kind}: {sum(hits)} of {len(hits)}", flush=True)
        results += hits
    print(f"Found {sum(results)} of {len(results)}, {sum(results) / len(results):.1%}")
    return 1 if alarms or sum(results) < 0.95 * len(results) else 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        sys.exit(main())
