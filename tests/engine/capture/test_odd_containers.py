"""Subclasses of built-in containers and callables, among what a model holds, takes and returns."""

import collections
import datetime
import functools
import types
import weakref

import pytest
import torch
from nets import Net
from torch import nn

import dl_depth
from dl_depth.engine.capture.containers import find_tensors, with_tensors
from dl_depth.engine.capture.snapshots import module_restored


class AttributeDict(dict):
    __getattr__ = dict.__getitem__  # so it raises KeyError, and `deepcopy` fails
    __setattr__ = dict.__setitem__


class FrozenDict(dict):
    def refuse(self, *_):
        raise TypeError("it is frozen")

    clear = __setitem__ = refuse

    def values(self):
        return [[value] for value in dict.values(self)]


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


class Slotted:
    __slots__ = "value"

    def __getattr__(self, name):
        raise KeyError(name)


class Settings:
    def __init__(self, **settings):
        self.settings = settings

    def __getattr__(self, name):
        return vars(self)["settings"][name]


def slotted(value):
    item = Slotted()
    item.value = value
    return item


def of_subclass(base, *args):
    return type("Subclass", (base,), {"__module__": __name__})(*args)


HELD = {
    "partial": lambda: of_subclass(functools.partial, torch.optim.Adam),
    "complex": lambda: of_subclass(complex, 1, 2),
    "property": lambda: of_subclass(property, print),
    "timedelta": lambda: of_subclass(datetime.timedelta, 1),
    "defaultdict": lambda: of_subclass(collections.defaultdict, list),
    "attribute dict": lambda: AttributeDict(rate=1),
    "frozen dict": lambda: FrozenDict(rate=1),
    "tuple": lambda: Pair(1, 2),
    "unset slot": Slotted,
    "settings": lambda: Settings(rate=1),
    "mapping proxy": lambda: types.MappingProxyType({"rate": 1}),
}


@pytest.mark.parametrize("kind", HELD)
def test_a_model_may_hold_take_and_return_it(kind):
    model = Net(lambda model, x, extra: (model.layer(x), extra), layer=nn.Linear(4, 2), held=HELD[kind]())
    report = dl_depth.profile(model, [torch.ones(3, 4), HELD[kind]()], train_step=True)
    assert report.macs.total == 3 * 4 * 2


def test_check_takes_a_model_that_holds_a_subclass_of_partial(cli, write):
    write(
        "net.py",
        """
        import functools
        from torch import nn

        class Factory(functools.partial):
            pass

        class Net(nn.Linear):
            def __init__(self):
                super().__init__(4, 2)
                self.make = Factory(print, 1)
        """,
    )
    write("dldepth.yaml", "models:\n  - {model: net.py:Net, input: 2x4, baseline: base.json}\n")
    assert cli("check", "--update").code == 0
    assert cli("check").code == 0


@pytest.mark.parametrize(
    "pack",
    [
        lambda x: AttributeDict(image=x),
        lambda x: FrozenDict(image=x),
        lambda x: [Pair(x, AttributeDict(rate=1))],
        lambda x: Settings(image=x),
        slotted,
    ],
)
def test_inputs_that_deepcopy_refuses_are_copied_by_their_parts(pack):
    original = pack(torch.ones(2))
    changed = with_tensors(original, lambda tensor: 2 * tensor)
    assert type(changed) is type(original)
    assert [tensor.tolist() for tensor in find_tensors([original, changed])] == [[1, 1], [2, 2]]


def test_an_input_that_cannot_be_copied_is_named():
    with pytest.raises(dl_depth.DlDepthError, match="a mappingproxy among them cannot be copied"):
        with_tensors(types.MappingProxyType({"image": torch.ones(2)}), torch.clone)


def test_what_a_pass_changes_inside_them_is_put_back():
    class Blocks(nn.Module, list):
        __hash__ = object.__hash__

    model = nn.Module()
    model.frozen, model.slotted, model.unset, model.blocks = FrozenDict(calls=0), slotted(1), Slotted(), Blocks()
    model.log, model.factory = of_subclass(list), of_subclass(functools.partial, print, [])
    model.ordered = of_subclass(collections.OrderedDict, {"first": 1, "second": 2})
    with module_restored(model):
        dict.__setitem__(model.frozen, "calls", 1)
        model.slotted.value = model.unset.value = model.log.last = 2
        model.log.append(1)
        model.factory.args[0].append(1)
        model.ordered.move_to_end("first")
        model.eval()
    assert (model.frozen, model.slotted.value, model.log, vars(model.log)) == ({"calls": 0}, 1, [], {})
    assert (model.factory.args, list(model.ordered), model.blocks.training) == (([],), ["first", "second"], True)
    with pytest.raises(KeyError):
        _ = model.unset.value


def test_a_model_may_hold_a_dead_weak_proxy():
    model = nn.Linear(4, 2)
    vars(model)["trainer"] = weakref.proxy(nn.ReLU())
    assert dl_depth.profile(model, ["3x4"], train_step=True).macs.total == 3 * 4 * 2
