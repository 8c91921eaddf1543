"""Accepting a finding by a comment on its line."""

import pytest

from dl_depth.features.shapes.allowing import is_allowed
from dl_depth.features.shapes.merges import Problem, split_allowed
from dl_depth.features.shapes.problem_view import verdict

CODE = """\
a = 1  #DLDepth :  Allow, since it is meant
b = "# dldepth: allow"
# dldepth: allow
c = (
    1  # noqa  # dldepth: allow
)
if a:  # dldepth: allow
    d = 1  # dldepth: allowance
"""
NET = """\
from torch import nn
class Net(nn.Linear):
    def __init__(self): super().__init__(5, 1)
    def forward(self, x):
        return super().forward(x) - x[:, 0]{}
"""


def test_the_comment_covers_its_statement_and_no_other(write):
    write("code.py", CODE)
    assert [line for line in range(1, 10) if is_allowed([""], f"code.py:{line}", [])] == [1, 4, 5, 6, 7]


@pytest.mark.parametrize("source", [None, "gone.py:1", "no line"])
def test_a_line_that_cannot_be_read_has_no_comment(source):
    assert not is_allowed(["a"], source, [])
    assert is_allowed(["a.b"], source, ["a"])


def test_a_saved_report_keeps_what_the_comment_allowed(cli, write):
    write("net.py", NET.format("  # dldepth: allow"))
    result = cli("shapecheck", "net.py", "-i", "8x5", "--json").json
    assert (result["ok"], [problem["source"] for problem in result["allowed"]]) == (True, ["net.py:5"])
    write("saved.json", cli("profile", "net.py", "-i", "8x5", "--json").out)
    write("net.py", NET.format(""))
    assert cli("shapecheck", "saved.json", "--json").json["ok"]


def test_an_error_is_counted_and_cannot_be_allowed():
    error = Problem("error", "a", [], "It fails.", {})
    assert split_allowed([error], ["*"]) == ([error], [])
    assert verdict([], [error, error._replace(module="b")]).text == "2 errors"
