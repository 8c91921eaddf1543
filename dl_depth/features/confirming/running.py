"""Takes a model's fingerprint: chooses weights and inputs on which it runs well, and then runs it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dl_depth.engine.capture.devices import CPU, memory_budget
from dl_depth.engine.capture.failures import PassFailed
from dl_depth.engine.capture.forward import forward_trace
from dl_depth.engine.capture.integers import spread_fills
from dl_depth.engine.capture.open_model import OpenModel, bytes_to_run
from dl_depth.engine.graph.trace import Trace
from dl_depth.features.confirming.inputs import PADDING_TOKENS, full_lengths, special_tokens
from dl_depth.features.confirming.passes import PassSketches, Specimen
from dl_depth.features.confirming.result import NotRun
from dl_depth.features.confirming.weights import factors_of_weights
from dl_depth.features.diff.weights import SAME_KEYS, KeyMatch
from dl_depth.features.profile.behaviour import Behaviour
from dl_depth.features.profile.fingerprint import Fingerprint, Recipe, Sketch
from dl_depth.features.profile.plan import Plan
from dl_depth.features.profile.profiling import opened
from dl_depth.support.errors import DlDepthError

_GAINS = (1.4, 1.0, 0.7, 0.5, 0.25)  # the first keeps a plain stack of ReLUs alive; shortcuts without norms need less
_MOST_GROWTH = 20  # of activations over the first layer's, past which a softmax or a sigmoid would saturate
_MOST_MACS_TO_DOUBLE = 5 * 10**9  # a larger model keeps a batch of 1


def first_fingerprint(
    plan: Plan, behaviour: Behaviour, *, is_quick: bool = False, with_spans: bool = False
) -> Fingerprint:
    """Returns the fingerprint of the plan's model, by a recipe that is chosen for it. Raises `NotRun` if it has none.

    A quick one is of forward passes in float32.
    """
    with _opened_to_run(plan) as model:
        recipe = _choose_recipe(model, behaviour)
        if not is_quick:
            with suppress(PassFailed):  # code that counts on float32's bits, or an operator that has no wider kernel
                return _run(model, behaviour, recipe._replace(dtype="float64"), SAME_KEYS, with_spans=with_spans)
        return _run(model, behaviour, recipe, SAME_KEYS, is_quick=is_quick, with_spans=with_spans)


def fingerprint_by(
    recipe: Recipe,
    plan: Plan,
    behaviour: Behaviour,
    match: KeyMatch,
    *,
    is_quick: bool = False,
    jitters: bool = False,
    with_spans: bool = False,
) -> Fingerprint:
    """Returns the fingerprint of the plan's model, on the weights and inputs of an earlier one's recipe.

    With `jitters`, the weights move by a rounding error, which shows how far rounding alone can move the results.
    """
    if is_quick:
        recipe = recipe._replace(dtype="float32")
    try:
        with _opened_to_run(plan) as model:
            return _run(model, behaviour, recipe, match, is_quick=is_quick, jitters=jitters, with_spans=with_spans)
    except NotRun as reason:
        if isinstance(reason.__cause__, PassFailed):
            _require_real_build(plan)
        raise


def _require_real_build(plan: Plan) -> None:
    """Raises the constructor's error if it fails in plain PyTorch, which a build without weights may not show."""
    with opened(plan) as model:
        model.with_build(lambda _: None, real=True)


@contextmanager
def _opened_to_run(plan: Plan) -> Iterator[OpenModel]:
    """Opens the model for the CPU and without autocast. Whatever goes wrong in the context is raised as `NotRun`."""
    try:
        with opened(plan) as as_planned:
            model = as_planned.with_settings(amp=None)
            if model.loaded.script_batch and not model.makes_up_inputs and not plan.inputs_from:
                raise NotRun("it runs only on the script's own data, which may differ from run to run")
            forward_trace(model)
            yield model
    except DlDepthError as error:
        raise NotRun(f"it fails on made-up weights and inputs ({' '.join(str(error).split()).rstrip('.')})") from error


def _require_room(trace: Trace, recipe: Recipe) -> None:
    width = 2 if recipe.dtype == "float64" else 1
    weights_and_gradients = 8 * sum(parameter.elements for parameter in trace.parameters)
    activations = bytes_to_run(trace, has_weights=True, backward=True, times=recipe.batch or 1)
    if width * (weights_and_gradients + activations) > memory_budget(CPU):
        raise NotRun("this machine has too little memory for it")


def _choose_recipe(model: OpenModel, behaviour: Behaviour) -> Recipe:
    """Returns the most searching inputs that the model takes, with weights that neither vanish nor blow up."""
    recipes = list(_candidate_inputs(model, behaviour))
    if any(value.dtype in ("float16", "bfloat16") for value in model.traces["forward"].values):
        recipes += [recipe._replace(keeps_casts=True) for recipe in recipes]
    failure = None
    for recipe in recipes:
        _require_room(model.traces["forward"], recipe)
        try:
            return _with_gain(model, behaviour, recipe)
        except PassFailed as error:
            failure = error
    assert failure
    raise failure


def _candidate_inputs(model: OpenModel, behaviour: Behaviour) -> Iterator[Recipe]:
    """Yields recipes from the most searching inputs to those of the profile.

    A batch of 2 shows what mixes samples, spread tokens what depends on their order, and padding what masks do.
    """
    trace = model.traces["forward"]
    shapes = [item.shape for item in trace.input_specs]
    has_one_sample = bool(shapes) and len(shapes[0]) > 1 and shapes[0][0] == 1
    can_double = model.makes_up_inputs and has_one_sample and trace.macs <= _MOST_MACS_TO_DOUBLE
    spread = spread_fills(trace) | model.fills
    choices = [spread | full_lengths(trace, spread), spread, model.fills]
    for number, fills in enumerate(choices):
        if fills in choices[:number]:
            continue
        integers = [(position, span.start, span.stop) for position, span in fills.items()]
        recipe = Recipe(
            "float32",
            _GAINS[0],
            factors=factors_of_weights(trace),
            integers=integers,
            draws_low=True,
            steps_weights=True,
            skips_counters=True,
            least_padding=PADDING_TOKENS,
            trained_buffers=[*behaviour.trained_buffers, *_empty_matrices(behaviour)],
            label_kind=behaviour.label_kind,
        )
        tokens = special_tokens(trace, fills) if fills else []
        paddings = [recipe._replace(pads=True, special_tokens=tokens)] if tokens else []
        for padded in (*paddings, recipe._replace(pads=True), recipe):
            for batch in (2, None) if can_double else (None,):
                yield padded._replace(batch=batch)


def _empty_matrices(behaviour: Behaviour) -> list[str]:
    """Returns the saved buffers that are matrices of zeros, such as a codebook that data or a checkpoint is to fill."""
    return [
        key
        for key, constant in (behaviour.constants or {}).items()
        if key in behaviour.state and not constant.sketch[0] and sum(size > 1 for size in behaviour.state[key]) > 1
    ]


def _with_gain(model: OpenModel, behaviour: Behaviour, recipe: Recipe) -> Recipe:
    """Returns the recipe with the largest gain that keeps activations in range, or else with the one that does best."""
    growths = {}
    for adds_identity in (False, True):
        for gain in _GAINS:
            candidate = recipe._replace(gain=gain, adds_identity=adds_identity)
            specimen = Specimen(model, candidate, SAME_KEYS, behaviour)
            specimen.run(training=False, measures_sizes=True)
            if specimen.has_nan:
                continue
            sizes = specimen.activation_sizes or [1]
            growths[gain] = max(sizes) / max(sizes[0], 1)
            if growths[gain] <= _MOST_GROWTH:
                break
        if growths:
            return candidate._replace(gain=min(growths, key=growths.__getitem__), ties=specimen.ties)
    raise PassFailed("Its outputs are NaN.")


def _run(
    model: OpenModel,
    behaviour: Behaviour,
    recipe: Recipe,
    match: KeyMatch,
    *,
    is_quick: bool = False,
    jitters: bool = False,
    with_spans: bool = False,
) -> Fingerprint:
    """Runs the model in eval mode, in training, and then in each again, which shows what training left behind."""
    _require_room(model.traces["forward"], recipe)

    def build() -> Specimen:
        return Specimen(model, recipe, match, behaviour, jitters=jitters)

    specimen = build()
    passes: dict[str, PassSketches] = {}
    try:
        passes["eval"] = specimen.run(training=False, backward=not is_quick)
    except PassFailed:
        if is_quick:
            raise
        specimen = build()  # code for inference need not allow gradients
        passes["eval"] = specimen.run(training=False)
    if behaviour.training:
        with suppress(PassFailed):  # the fingerprint then lacks training, and so confirms nothing about it
            passes["training"] = specimen.run(training=True, backward=not is_quick)
            if not is_quick:
                if recipe.steps_weights:
                    specimen.step_weights()
                passes["later"] = {"outputs": specimen.run(training=False)["outputs"]}
                again = specimen.run(training=True)  # a running sum starts to count only now
                passes["again"] = {subject: again[subject] for subject in ("outputs", "buffers")}
    sketches = {f"{mode} {subject}": found for mode, subjects in passes.items() for subject, found in subjects.items()}
    operators = f"{specimen.operator_sum:x}" if specimen.operator_sum else None
    fingerprint = Fingerprint(recipe, sketches, specimen.has_nan, operators)
    if not with_spans:
        return fingerprint
    specimen = build()  # what training has left behind would carry a difference from one span to others
    return fingerprint._replace(spans=_sketch_spans(specimen, can_train="training" in passes))


def _sketch_spans(specimen: Specimen, *, can_train: bool) -> dict[str, dict[str, Sketch]]:
    """Returns the sketches of the spans in eval mode, and of those that give something else in training."""
    try:
        in_eval = specimen.run_spans(training=False)
        in_training = specimen.run_spans(training=True) if can_train else {}
    except PassFailed:  # its code counts on what some layer gives
        return {}
    only_in_training = {name: sketch for name, sketch in in_training.items() if sketch != in_eval.get(name)}
    return {"eval": in_eval, "training": only_in_training}
