"""Finds in a constructor's source which parts of a config it reads, so that one message can name them all.

It follows the config into the functions and classes that it is passed to. No figure depends on this.
"""

import ast
import inspect
import textwrap
from dataclasses import dataclass, field
from typing import Any

from dl_depth.engine.loaders.configs.own_classes import parameters_of
from dl_depth.support.interpreter import replaced

_MOST_FUNCTIONS = 300
_TENSOR_ATTRIBUTES = ("shape", "ndim", "T")


@dataclass
class PartsRead:
    """The dotted names that some code reads, such as `config.data.width`, in the order of its lines."""

    needed: list[str] = field(default_factory=list)
    optional: list[str] = field(default_factory=list)  # read with a default, or after a test
    called: list[str] = field(default_factory=list)  # methods, and the argument itself if it is a layer or a function
    only_in_branches: list[str] = field(default_factory=list)  # those of `needed` that some settings never reach

    def includes(self, name: str) -> bool:
        """Returns whether the code reads this part, or one within it."""
        return any(f"{read}.".startswith(f"{name}.") for read in (*self.needed, *self.optional))


def find_parts_read(factory: Any, parameter: str) -> PartsRead:
    """Returns the parts of this parameter that a class or function reads. Without its source there are none."""
    reader = _CodeReader()
    reader.follow(factory, {parameter: parameter})
    needed = [name for name in dict.fromkeys(reader.read) if name not in reader.optional]
    all_names = [*reader.read, *reader.optional]
    innermost = [name for name in needed if not any(other.startswith(f"{name}.") for other in all_names)]
    only_in_branches = [name for name in innermost if name not in reader.always_read]
    return PartsRead(innermost, list(reader.optional), reader.called, only_in_branches)


@dataclass
class _Function:
    """A function that is being read."""

    function: Any
    owner: type | None  # the class of its `self`
    configs: dict[str, str]  # the dotted name that each variable holds, by its spelling, such as `self.config`


class _CodeReader:
    def __init__(self) -> None:
        self.read: list[str] = []
        self.always_read: set[str] = set()
        self.optional: set[str] = set()
        self.called: list[str] = []
        self._seen: set[Any] = set()
        self._is_in_branch = False

    def follow(self, callee: Any, configs: dict[str, str], owner: type | None = None) -> None:
        """Reads a function, or a class's constructor and then its other methods, whose variables hold `configs`."""
        if not isinstance(callee, type):
            self._read_function(_Function(callee, owner, configs))
            return
        self._read_function(_Function(inspect.getattr_static(callee, "__init__"), callee, configs))
        kept = {spelling: name for spelling, name in configs.items() if spelling.startswith("self.")}
        if kept:
            self._read_function(_Function(getattr(callee, "forward", None), callee, kept))

    def _read_function(self, scope: _Function) -> None:
        scope.function = inspect.unwrap(scope.function)
        visit = (scope.function, scope.owner, tuple(scope.configs.items()), self._is_in_branch)
        if not inspect.isfunction(scope.function) or visit in self._seen or len(self._seen) > _MOST_FUNCTIONS:
            return
        self._seen.add(visit)
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(scope.function)))
        except (OSError, SyntaxError):
            return
        self._visit(tree, scope)

    def _visit(self, node: ast.AST, scope: _Function) -> None:
        if isinstance(node, ast.Call):
            self._visit_call(node, scope)
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            self._visit(node.value, scope)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self._assign(target, _config_name(node.value, scope), scope)
        elif name := _config_name(node, scope):
            if "." in name:
                self._note_read(name)
        elif isinstance(node, ast.If | ast.IfExp):
            self._visit(node.test, scope)
            with replaced(self, "_is_in_branch", True):
                for child in list(ast.iter_child_nodes(node))[1:]:
                    self._visit(child, scope)
        else:
            if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.In | ast.NotIn):
                self._note_optional(node.comparators[0], node.left, scope)
            for child in ast.iter_child_nodes(node):
                self._visit(child, scope)

    def _note_read(self, name: str) -> None:
        self.read.append(name)
        if not self._is_in_branch:
            self.always_read.add(name)

    def _assign(self, target: ast.expr, held: str | None, scope: _Function) -> None:
        """Notes that a variable now holds a config or a part, or that the code sets a part itself."""
        spelling = ast.unparse(target)
        part = None if spelling in scope.configs else _config_name(target, scope)
        if part and part not in self.read:
            self.optional.add(part)
        elif held and not part:
            scope.configs[spelling] = held

    def _visit_call(self, call: ast.Call, scope: _Function) -> None:
        function = call.func
        if isinstance(function, ast.Name) and function.id in ("getattr", "hasattr") and len(call.args) > 1:
            self._note_optional(call.args[0], call.args[1], scope)
        if isinstance(function, ast.Attribute) and function.attr in ("get", "pop", "setdefault") and call.args:
            self._note_optional(function.value, call.args[0], scope)
        if ast.unparse(function) == "self.save_hyperparameters":
            _keep_as_hyperparameters(call, scope)
        if called := _config_name(function, scope):
            self.called.append(called)
        self._visit(function.value if isinstance(function, ast.Attribute) else function, scope)
        for argument in (*call.args, *call.keywords):
            self._visit(argument, scope)
        self._follow_call(call, scope)
        for argument in call.args:
            if _own_method(argument, scope):  # as in `self.apply(self.init_weights)`
                self._follow_call(ast.Call(argument, [], []), scope)

    def _note_optional(self, config: ast.expr, key: ast.expr, scope: _Function) -> None:
        if (name := _config_name(config, scope)) and isinstance(key, ast.Constant):
            self.optional.add(f"{name}.{key.value!s}")

    def _follow_call(self, call: ast.Call, scope: _Function) -> None:
        """Reads the function or class that is called, if it is given a config or shares a `self` that holds one."""
        method = _own_method(call.func, scope)
        callee = method or _global_object(call.func, scope)
        if not isinstance(callee, type) and not inspect.isfunction(callee):
            return
        parameters = parameters_of(callee)
        parameters.pop("self", None)
        given = dict(zip(parameters, call.args, strict=False))
        given |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
        for keyword in call.keywords:
            if keyword.arg is None and (spread := _config_name(keyword.value, scope)):
                self._note_spread(spread, [item for key, item in parameters.items() if key not in given])
        configs = {parameter: name for parameter, value in given.items() if (name := _config_name(value, scope))}
        if method:
            configs |= {spelling: name for spelling, name in scope.configs.items() if spelling.startswith("self.")}
        if configs:
            self.follow(callee, configs, scope.owner if method else None)
        if method:
            scope.configs |= {spelling: name for spelling, name in configs.items() if spelling.startswith("self.")}

    def _note_spread(self, config: str, parameters: list[inspect.Parameter]) -> None:
        """Notes the parts that `**config` gives to these parameters."""
        for parameter in parameters:
            if parameter.default is parameter.empty:
                self._note_read(f"{config}.{parameter.name}")
            else:
                self.optional.add(f"{config}.{parameter.name}")


def _config_name(node: ast.AST, scope: _Function) -> str | None:
    """Returns the dotted name of the config or part that an expression is, or None if it is neither."""
    if isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in scope.configs:
        return scope.configs[ast.unparse(node)]
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "vars" and node.args:
        return _config_name(node.args[0], scope)
    if isinstance(node, ast.Attribute) and node.attr not in _TENSOR_ATTRIBUTES and not node.attr.startswith("__"):
        part = node.attr
    elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str):
        part = node.slice.value
    else:
        return None
    outer = _config_name(node.value, scope)
    return f"{outer}.{part}" if outer else None


def _keep_as_hyperparameters(call: ast.Call, scope: _Function) -> None:
    """Notes what Lightning keeps in `self.hparams`: the config that it is given, or else each argument by name."""
    if not call.args:
        scope.configs |= {f"self.hparams.{spelling}": name for spelling, name in scope.configs.items()}
    elif name := _config_name(call.args[0], scope):
        scope.configs["self.hparams"] = name


def _own_method(function: ast.expr, scope: _Function) -> Any:
    """Returns the function that `self.name` or `super().name` stands for, or None."""
    if scope.owner is None or not isinstance(function, ast.Attribute):
        return None
    receiver = ast.unparse(function.value)
    if receiver == "self":
        return getattr(scope.owner, function.attr, None)
    if not receiver.startswith("super("):
        return None
    methods = [vars(base)[function.attr] for base in scope.owner.__mro__ if function.attr in vars(base)]
    methods = [inspect.unwrap(method) for method in methods]
    if scope.function in methods:
        methods = methods[methods.index(scope.function) + 1 :]
    return methods[0] if methods else None


def _global_object(expression: ast.expr, scope: _Function) -> Any:
    """Returns what a global name, or a dotted path through modules, stands for, or None."""
    if isinstance(expression, ast.Name):
        return scope.function.__globals__.get(expression.id)
    if isinstance(expression, ast.Attribute) and inspect.ismodule(module := _global_object(expression.value, scope)):
        return vars(module).get(expression.attr)
    return None
