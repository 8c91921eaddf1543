"""Loads an ONNX file: reads it, builds its module, and notes how its figures differ from its source's."""

from pathlib import Path

from dl_depth.engine.capture.loaded import Loaded
from dl_depth.engine.loaders.onnx.batch_norms import drop_made_up_statistics
from dl_depth.engine.loaders.onnx.converting import convert
from dl_depth.engine.loaders.onnx.copies import count_copied_elements
from dl_depth.engine.loaders.onnx.digests import graph_digest
from dl_depth.engine.loaders.onnx.folding import fold_recurrent_weights
from dl_depth.engine.loaders.onnx.inputs import FileInputs
from dl_depth.engine.loaders.onnx.linear_layers import join_linear_layers
from dl_depth.engine.loaders.onnx.modules import Blueprint, OnnxModel
from dl_depth.engine.loaders.onnx.names import has_folded_norm
from dl_depth.engine.loaders.onnx.reading import MOST_NESTED, Damaged, TooDeep, read_model
from dl_depth.engine.loaders.onnx.recurrent_layers import count_padded_biases, mark_stacked_states
from dl_depth.engine.loaders.onnx.tensors import TensorReader
from dl_depth.support.errors import DlDepthError, listed
from dl_depth.support.units import counted


def digest_of(reference: str) -> str:
    """Returns the digest of this file's graph, which no name of a node changes."""
    blueprint, _ = _read(reference)
    return graph_digest(blueprint.file, blueprint.roles)


def _read(reference: str) -> tuple[Blueprint, TensorReader]:
    path = Path(reference).expanduser()
    tensors = TensorReader(path)
    try:
        file = convert(read_model(path), reference, tensors)
    except Damaged as error:
        raise DlDepthError(
            f"{reference} is damaged, or is no ONNX file: {error}. Download or export it again."
        ) from error
    except TooDeep as error:
        raise DlDepthError(
            f"{reference} nests its subgraphs or functions more than {MOST_NESTED} deep, which is the limit. "
            "Export it with less nesting; a function may not call itself."
        ) from error

    drop_made_up_statistics(file)
    join_linear_layers(file)
    mark_stacked_states(file)
    fold_recurrent_weights(file)
    return Blueprint(file), tensors


def from_onnx(reference: str) -> Loaded:
    """Returns how to build and feed the model in this file."""
    blueprint, tensors = _read(reference)
    file = blueprint.file
    notes = []
    if tensors.missing_files:
        notes.append(
            f"Its weights are missing with {listed(tensors.missing_files, most=2)}, so made-up ones stand in. "
            "Masks and fixed tables among them count as parameters."
        )
    if folded := sum(map(has_folded_norm, file.graph.all_steps())):
        notes.append(
            f"Batch norms were folded into {counted(folded, 'convolution')}, so their scales and shifts are no "
            "parameters of their own. That changes no MACs and no depth."
        )
    if doubtful := sum(file.stored[name].elements for name in blueprint.possible_fillers):
        notes.append(
            f"Its parameters include {doubtful:,} ones and zeros. They are untrained weights, or constants that the "
            "exporter wrote, as for a norm that learns nothing; the file does not say which."
        )
    computed = file.folded_constants.intersection(blueprint.parameters).difference(blueprint.possible_fillers)
    if constants := sum(file.stored[name].elements for name in computed):
        notes.append(f"Of its parameters, {constants:,} may be constants that the exporter has folded.")
    if padding := count_padded_biases(file, blueprint.parameters):
        notes.append(
            f"Its parameters include {padding:,} zeros in the second bias of recurrent layers. Exporters write those "
            "for a layer that has only one bias, as Keras's LSTM does."
        )
    if copied := count_copied_elements(file.stored[name] for name in blueprint.parameters):
        notes.append(
            f"Its parameters include {copied:,} in matrices that repeat another. Exporters copy a tied weight, which "
            "counts once in the source model and here once for each copy."
        )
    if any(not file.stored[name].dtype.is_floating_point for name in blueprint.parameters):
        notes.append(
            "Its quantized weights count as frozen. Each layer is run in floats, so activation memory holds that "
            "layer's weights as floats too, which a runtime with integer kernels does not need."
        )
    inputs = FileInputs(file, notes)
    return Loaded(
        reference,
        lambda: OnnxModel(blueprint),
        default_inputs=lambda _: [],
        declared_inputs=inputs.complete,
        choose_defaults=inputs.choose_defaults,
        notes=notes,
        is_export=True,
    )
