"""Profiles every torchvision model, one of each timm family and a range of transformers architectures.

    python benchmarks/sweep.py [torchvision] [timm] [transformers] [--real]

A model fails if it crashes, has an incomplete count, a shape alarm or no path, or has rows that do not add up. With
--real, models under 30 M parameters and 6 G-MACs must also give the same report from a real run on the CPU.
Parameters that differ from those that torchvision publishes get a note.
"""

import sys
import tempfile
import time
from pathlib import Path

import dl_depth

ARCHITECTURES = """
    BertForMaskedLM RobertaForSequenceClassification DistilBertModel AlbertModel ElectraForPreTraining DebertaV2Model
    ModernBertForMaskedLM MobileBertModel LongformerModel XLNetLMHeadModel GPT2LMHeadModel GPTNeoXForCausalLM
    OPTForCausalLM BloomForCausalLM FalconForCausalLM LlamaForCausalLM MistralForCausalLM Qwen3ForCausalLM
    Gemma2ForCausalLM Phi3ForCausalLM MixtralForCausalLM Qwen3MoeForCausalLM DeepseekV3ForCausalLM OlmoeForCausalLM
    GptOssForCausalLM MambaForCausalLM T5ForConditionalGeneration BartForConditionalGeneration MarianMTModel
    SwitchTransformersForConditionalGeneration ViTForImageClassification SwinForImageClassification ConvNextV2Model
    Dinov2Model BeitModel SegformerForSemanticSegmentation DetrForObjectDetection YolosForObjectDetection
    DPTForDepthEstimation VideoMAEForVideoClassification TimesformerModel CLIPModel SiglipModel
    LlavaForConditionalGeneration WhisperForConditionalGeneration Wav2Vec2ForCTC HubertModel ASTForAudioClassification
    Speech2TextForConditionalGeneration
"""


def torchvision_models():
    from torchvision import models

    for name in models.list_models():
        yield f"torchvision:{name}", models.get_model_weights(name).DEFAULT.meta["num_params"]


def timm_models():
    import timm

    for family in timm.list_modules():
        names = timm.list_models(module=family)
        small = [name for name in names if any(word in name for word in ("tiny", "small", "nano", "18", "_s", "b0"))]
        if names:
            yield f"timm:{(small or names)[0]}", None


def transformers_models():
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        for name in ARCHITECTURES.split():
            getattr(transformers, name).config_class(architectures=[name]).save_pretrained(Path(folder, name))
            yield f"hf:{Path(folder, name)}", None


def faults(model, published_params, real):
    report = dl_depth.profile(model)
    if not report.macs.complete:
        yield f"incomplete: {report.macs.uncounted}"
    if not report.shapes.ok:
        yield f"shape alarm in {report.shapes.problems[0].module}"
    if report.depth.nominal is None:
        yield "no path"
    if sum(layer.params for layer in report.layers) != report.params.total:
        yield "rows do not add up"
    # Some published weights lack the auxiliary heads that the model is built with, or were made for a larger input.
    if published_params not in (None, report.params.total, report.params.total - report.params.unused):
        print(f"  note: {model} has {report.params.total:,} parameters, its default weights {published_params:,}")
    if real and report.params.total < 30e6 and report.macs.total < 6e9:
        again = dl_depth.profile(model, device="cpu").to_dict()
        if differing := [key for key, value in report.to_dict().items() if again[key] != value]:
            yield f"a real run differs in {differing}"


def main(arguments):
    suites = {"torchvision": torchvision_models, "timm": timm_models, "transformers": transformers_models}
    failures = 0
    for suite in [name for name in arguments if name in suites] or suites:
        start, count, failed = time.perf_counter(), 0, 0
        for model, published_params in suites[suite]():
            try:
                found = list(faults(model, published_params, "--real" in arguments))
            except Exception as error:
                found = [f"{type(error).__name__}: {error}"]
            count, failed = count + 1, failed + bool(found)
            if found:
                print(f"{model}: {'; '.join(found)}", flush=True)
        print(f"{suite}: {count - failed} passed, {failed} failed, in {time.perf_counter() - start:.0f} s", flush=True)
        failures += failed
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
