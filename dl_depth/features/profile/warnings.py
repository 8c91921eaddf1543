"""What qualifies a report's figures, in sentences that every command shows."""

from dl_depth.engine.figures.layers import layers_behind
from dl_depth.features.mistakes.result import KINDS
from dl_depth.features.profile.report import Report
from dl_depth.features.train_step.result import OPTIMIZERS, TrainStep
from dl_depth.support.errors import listed
from dl_depth.support.units import counted, show_bytes, show_macs

_KERNELS = {"dropout": "dropout", "attention": "attention", "rms_norm": "RMS norm"}


def warnings_about(report: Report) -> list[str]:
    """Returns a sentence for each thing that a reader should know before trusting a report's figures."""
    warnings = [*report.notes, *_compute_warnings(report), *_recording_warnings(report), *_weight_warnings(report)]
    if report.behaviour and report.behaviour.error:
        warnings.append(f"It is judged on its eval pass alone. {report.behaviour.error}")
    if report.train_step:
        warnings += step_warnings(report.train_step)
    return warnings


def _compute_warnings(report: Report) -> list[str]:
    """Returns warnings about what the MACs include and leave out."""
    warnings = []
    if report.macs.masked_experts:
        warnings.append(
            "The MACs are those of the experts that each token is routed to. This code runs every expert and masks "
            f"the rest, which takes {show_macs(report.macs.total + report.macs.masked_experts)}."
        )
    # A prompt's attention is counted in full, so a further token should cost no more than each of its own.
    if (times := _next_token_ratio(report)) > 2:
        warnings.append(
            f"The next token costs {times:,.0f} times as much as one in the prompt. This code passes its whole cache "
            "through weights again at each step, which a serving engine may avoid."
        )
    if not report.macs.complete:
        unknown = listed(report.macs.uncounted)
        warnings.append(f"The MACs are a lower bound: no rule counts {unknown}. dl_depth.register_rule adds one.")
    if report.macs.left_out:
        warnings.append(f"The MACs leave out Fourier transforms: {listed(report.macs.left_out, most=4)}.")
    return warnings


def _next_token_ratio(report: Report) -> float:
    """Returns the MACs of one more token over those of a token in the prompt, or 0 if either is missing."""
    if not report.decode or not report.macs.per_token:
        return 0
    in_prompt = report.macs.per_token * report.inputs[0].shape[0]  # one for each sequence
    return report.decode.macs / in_prompt if in_prompt else 0


def _recording_warnings(report: Report) -> list[str]:
    """Returns warnings about how the figures were come by."""
    warnings = []
    if report.memory.least_activation_bytes is None:
        warnings.append("Its activation memory was saved as the least possible. Profile it again for the real figure.")
    if report.params.from_constants:
        warnings.append("The parameters are the frozen model's constants. Freezing folds norms, and keeps buffers too.")
    if report.macs.data_dependent:
        places = listed(report.macs.data_dependent, most=2)
        warnings.append(f"The cost may depend on the data: the pass reads values at {places}. The run was seeded.")
    return warnings


def _weight_warnings(report: Report) -> list[str]:
    """Returns warnings about weights that play no part in the output, and one line on any mistakes."""
    warnings = []
    if report.params.unused:
        warnings.append(
            f"Unused in eval mode: {listed(report.params.unused_parts or report.params.unused_names, most=4)}."
        )
    kinds = report.suspected or [mistake.kind for mistake in report.mistakes or () if not mistake.allowed]
    if kinds:
        headings = listed(dict.fromkeys(KINDS[kind][0].lower() + KINDS[kind][1:] for kind in kinds))
        warnings.append(f"This may be a mistake: {headings}. dldepth shapecheck gives the line.")
    if "discarded" not in kinds and (stranded := _stranded_layers(report)):
        warnings.append(
            f"No path leads from {listed(stranded, most=3)} to an output, so the depths leave that out. A result "
            "that is dropped, or only chooses among other data, ends a path."
        )
    if report.params.unregistered and "unregistered" not in kinds:
        warnings.append(
            f"The count includes {report.params.unregistered:,} parameters that model.parameters() lacks, so no "
            "optimizer would see them. Are some modules in a plain list?"
        )
    return warnings


def step_warnings(step: TrainStep) -> list[str]:
    """Returns a sentence for each way in which a real training step may differ from this one, or fail."""
    warnings = []
    if step.macs.uncounted:
        warnings.append(f"The step's MACs are a lower bound: no rule counts {listed(step.macs.uncounted)}.")
    if step.without_gradient:
        owners = dict.fromkeys(name.removesuffix(".weight").removesuffix(".bias") for name in step.without_gradient)
        count = counted(len(step.without_gradient), "trainable tensor")
        warnings.append(f"No gradient reaches {count} in this step, in {listed(owners, most=3)}.")
    if step.weight_dtype == step.settings.amp == "float16":
        warnings.append("A GradScaler refuses float16 gradients. To train with one, add --dtype float32.")
    if step.trains_quantized:
        warnings.append("Quantized weights cannot be trained, so this is a step of the dense model. Try an adapter.")
    return warnings + _sharding_warnings(step) + _kernel_warnings(step)


def _sharding_warnings(step: TrainStep) -> list[str]:
    warnings = []
    if step.has_padded_shards:
        warnings.append(
            "FSDP divides a weight along its first axis, and some here, such as stacked experts, have too few rows "
            "for these shards and are padded. Try fewer shards."
        )
    if step.whole_gradient_bytes:
        warnings.append(
            "These shards reduce the gradients after each batch. Trainer and accelerate do that only with "
            "sync_each_batch=True, and otherwise keep them whole: up to "
            f"{show_bytes(step.whole_gradient_bytes)} more on each GPU."
        )
    if step.settings.shards > 1 and OPTIMIZERS[step.settings.optimizer].is_8bit:
        warnings.append(
            "bitsandbytes' 8-bit AdamW cannot run on fully_shard's weights. Use torchao's AdamW8bit, whose state is "
            "about as large, or --optimizer fused-adamw."
        )
    return warnings


def _kernel_warnings(step: TrainStep) -> list[str]:
    """Returns warnings about kernels that keep other tensors than a reader would expect."""
    warnings = []
    if step.unfused_attention:
        places = listed((module or "the model" for module in step.unfused_attention), most=1)
        warnings.append(
            f"CUDA has no fused kernel for the attention in {places} among those that the model allows, so its scores "
            "are kept; with the math kernel off, CUDA refuses the call. Check that the head size is a multiple of 8, "
            "that the operands and the mask have a last stride of 1, and that the dtype suits the card and the kernel."
        )
    if step.has_recurrent_layers:
        warnings.append("Recurrent layers are counted as loops of products. cuDNN and oneDNN keep other amounts.")
    if step.measured and step.measured.device == "cpu" and (step.differs_on_cpu or step.settings.amp):
        kernels = [_KERNELS.get(name, name) for name in step.differs_on_cpu]
        if step.settings.amp:
            kernels.append("autocast")
        warnings.append(f"The prediction is for a GPU, and a CPU keeps other tensors for {listed(kernels)}.")
    return warnings


def _stranded_layers(report: Report) -> list[str]:
    """Returns the weight layers that an input feeds, but that reach no output."""
    reaching = layers_behind(report.layers, report.outputs)
    reaching |= {layer.fused_with for layer in report.layers if layer.name in reaching and layer.fused_with}
    weighted = (layer for layer in report.layers if layer.length is not None)
    return [layer.label for layer in weighted if reaching.isdisjoint((layer.name, layer.fused_with))]
