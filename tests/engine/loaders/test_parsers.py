"""Whatever is typed, a parser gives a value or one of our messages."""

import json
from contextlib import suppress
from pathlib import Path

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import dl_depth
from dl_depth import DlDepthError
from dl_depth.engine.graph.shapes import parse_input, parse_shape
from dl_depth.engine.loaders.specs.spec import BLOCK_KEYS, Block
from dl_depth.features.gate.config import Entry, Limits, read_config
from dl_depth.features.profile.limits import parse_limits
from dl_depth.features.profile.metrics import METRICS
from dl_depth.features.shapes.pairs import check_shapes
from dl_depth.features.shapes.result import ShapeCheck
from dl_depth.features.shapes.sizes import parse_sizes
from dl_depth.output.rendering import render
from dl_depth.support.arguments import parse_args

TYPED = st.text("0123456789xX×,. ()[]=:+-_%eEGMkNb²٣\n", max_size=16) | st.text(max_size=8)
SCALARS = st.none() | st.booleans() | st.integers(-2, 9) | st.integers() | st.floats() | TYPED


def documents(keys):
    keys = st.sampled_from(list(keys)) | st.integers(0, 1)
    return st.recursive(
        SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=4), max_leaves=8
    )


@given(
    st.lists(st.integers(1, 99), min_size=1, max_size=5),
    st.sampled_from(["x", "X", "×", ",", ", ", " ", " x "]),
    st.sampled_from(["{}", "({})", "[{}]", " {} "]),
)
def test_a_shape_reads_back(sizes, separator, brackets):
    assert parse_shape(brackets.format(separator.join(map(str, sizes)))) == tuple(sizes)


@settings(max_examples=300)
@given(TYPED, TYPED, st.sampled_from(list(METRICS)))
def test_typed_text_never_crashes(text, other, metric):
    for parse in (
        parse_input,
        parse_sizes,
        lambda _: parse_limits(f"{metric}:{text}"),
        lambda _: parse_args([f"a={text}"]),
        lambda _: render(ShapeCheck(ok=False, **check_shapes(text, other)._asdict()), "table"),
    ):
        try:
            parse(text)
        except DlDepthError as error:
            assert str(error).endswith((".", "?"))


@given(*[st.lists(st.sampled_from(["1", "2", "3", "7", "8", "N"]), min_size=1, max_size=6).map("x".join)] * 2)
def test_any_two_shapes_get_a_verdict(first, second):
    with suppress(DlDepthError):
        result = check_shapes(first, second)
        assert render(ShapeCheck(ok=not result.problems, **result._asdict()), "table")
        assert first != second or not result.problems


def blocks_like(kind):
    needed, optional = (keys.split() for keys in BLOCK_KEYS[kind])
    values = {
        "branches": st.lists(st.integers(1, 3), min_size=6, max_size=6),
        "norm": st.sampled_from(["group", "layer", "none"]),
        "activation": st.sampled_from(["gelu", "none"]),
        "bias": st.booleans(),
        "shortcut": st.booleans(),
        "rate": st.just(0.1),
    }
    needed, optional = ({key: values.get(key, st.integers(1, 4)) for key in keys} for keys in (needed, optional))
    return st.fixed_dictionaries({"block": st.just(kind), **needed}, optional=optional)


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(list(BLOCK_KEYS)).flatmap(blocks_like), min_size=1, max_size=3)
    | documents(Block.model_fields)
)
def test_a_spec_builds_a_model_that_runs_or_is_refused_as_a_spec(stem):
    Path("net.yaml").write_text(yaml.safe_dump({"input": "4x8x8", "num_classes": 3, "stem": stem}, sort_keys=False))
    try:
        assert dl_depth.profile("net.yaml").macs.complete
    except DlDepthError as error:
        assert str(error).startswith("net.yaml")


@settings(max_examples=150)
@given(
    st.dictionaries(st.sampled_from(list(Entry.model_fields)), documents([*Limits.model_fields, "max", "max_increase"]))
)
def test_a_config_is_read_or_refused_with_its_place(entry):
    Path("dldepth.yaml").write_text(yaml.safe_dump({"models": [{"model": "lenet", **entry}]}, sort_keys=False))
    try:
        assert all(limit.metric.name in METRICS for limit in read_config(Path("dldepth.yaml"))[0][0].limits.parsed())
    except DlDepthError as error:
        assert "dldepth.yaml:" in str(error)


def test_deeply_nested_json_is_refused(refused, write):
    assert "not valid JSON" in refused("profile", write("deep.json", "[" * 100_000))
    assert "damaged" in refused("profile", write("odd.json", json.dumps({"schema_version": 1, "layers": 3})))
