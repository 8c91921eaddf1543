"""Holds `--fit` and the forecast to plain PyTorch on a real GPU.

    python benchmarks/gpu.py measure RUNS.jsonl [kernels] [times] [batches]   # on a GPU that is otherwise idle
    python benchmarks/gpu.py judge RUNS.jsonl CARD                            # anywhere; CARD is as for --hardware

Measuring uses nothing of dldepth. `kernels` times the parts of some models, for `forecast.py` to fit; `times` and
`batches` take other models. `h100.jsonl` has the runs of an H100 SXM under torch 2.11, CUDA 13 and cuDNN 9.19.
"""

import gc
import json
import re
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import torch
import torchvision
import transformers

import dl_depth

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import real_steps

LLAMA = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 131072, "dtype": "bfloat16"}
CONFIGS = {
    "gpt2": ("GPT2LMHeadModel", {}),
    "bert": ("BertForMaskedLM", {}),
    "llama-1b": ("LlamaForCausalLM", LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}),
    "llama-8b": ("LlamaForCausalLM", LLAMA | {"intermediate_size": 14336}),
    "qwen3-0.6b": ("Qwen3ForCausalLM", LLAMA | {"hidden_size": 1024, "intermediate_size": 3072,
                   "num_hidden_layers": 28, "num_attention_heads": 16, "vocab_size": 151936}),
    "opt": ("OPTForCausalLM", {}),
    "roberta": ("RobertaForMaskedLM", {"max_position_embeddings": 514}),
    "pythia": ("GPTNeoXForCausalLM", {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24,
               "num_attention_heads": 16, "dtype": "bfloat16"}),
    "gemma3-1b": ("Gemma3ForCausalLM", {"hidden_size": 1152, "intermediate_size": 6912, "num_attention_heads": 4,
                  "num_key_value_heads": 1, "dtype": "bfloat16"}),
    "olmo2-1b": ("Olmo2ForCausalLM", {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
                 "num_attention_heads": 16, "vocab_size": 100352, "dtype": "bfloat16"}),
}  # fmt: skip
SCRATCH = tempfile.TemporaryDirectory()
IMAGE = "3x224x224"
# A model, one sample, the autocast, and the batch at which it is timed
FITTED = [
    *((name, IMAGE, "bfloat16", 128) for name in ("vgg16", "densenet121", "efficientnet_b0", "regnet_y_3_2gf")),
    *((name, IMAGE, "bfloat16", 128) for name in ("vit_b_16", "swin_t", "shufflenet_v2_x1_0")),
    *(
        (name, IMAGE, amp, 128)
        for name in ("resnet50", "mobilenet_v3_large", "convnext_tiny")
        for amp in (None, "bfloat16")
    ),
    ("r3d_18", "3x16x112x112", "float16", 16),
    ("gpt2", "1024", None, 8),
    ("gpt2", "1024", "bfloat16", 16),
    ("bert", "512", None, 16),
    ("bert", "512", "float16", 32),
    ("llama-1b", "2048", None, 4),
    ("qwen3-0.6b", "1024", None, 8),
]
JUDGED = [
    ("opt", "1024", "float16", 16),
    ("roberta", "512", "bfloat16", 32),
    ("pythia", "2048", None, 4),
    ("gemma3-1b", "1024", None, 4),
    ("olmo2-1b", "2048", None, 4),
    ("alexnet", IMAGE, None, 512),
    ("squeezenet1_1", IMAGE, "bfloat16", 256),
    ("mnasnet1_0", IMAGE, "float16", 128),
    ("resnext50_32x4d", IMAGE, "float16", 128),
    ("wide_resnet50_2", IMAGE, None, 64),
    ("maxvit_t", IMAGE, "bfloat16", 64),
    ("mc3_18", "3x16x112x112", "bfloat16", 16),
]
PARTS = {
    "optimizer": "foreach", "convolution": "conv", "batch_norm": "batch_norm", "layer_norm": "layer_norm",
    "attention": "attention", "softmax": "softmax", "pool": "max_pool", "product": "mm$|linear|matmul", "other": "",
}  # fmt: skip


def part_of(operator):
    part = next(part for part, pattern in PARTS.items() if re.search(pattern, operator))
    return part + " backward" * ("backward" in operator and part != "other")


def config_of(name):
    architecture, settings = CONFIGS[name]
    return getattr(transformers, architecture).config_class(architectures=[architecture], **settings)


def built(name):
    with torch.device("cuda"):
        if name in CONFIGS:
            return getattr(transformers, CONFIGS[name][0])._from_config(config_of(name))
    return torchvision.models.get_model(name).cuda()


def inputs_of(name, sample, batch, trains):
    shape = batch, *map(int, sample.split("x"))
    if name not in CONFIGS:
        return [torch.randn(shape, device="cuda")]
    tokens = torch.randint(1000, shape, device="cuda")
    return {"input_ids": tokens} | ({"labels": tokens} if trains else {})


def milliseconds(work):
    """The median of five rounds of about 60 ms, after three calls to warm up."""

    def timed(calls):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - start) / calls

    timed(2)
    calls = int(60 / timed(1)) + 1
    return statistics.median(timed(calls) for _ in range(5))


def passes(model, name, sample, amp, batch):
    """Each kind of run, as a function. The model is in the right mode until the next is asked for."""
    dtype, inputs = amp and getattr(torch, amp), inputs_of(name, sample, batch, False)

    def forward():
        with torch.no_grad(), torch.autocast("cuda", dtype, enabled=amp is not None):
            real_steps.forward(model, inputs)

    model.eval()
    yield "forward", forward
    labelled, optimizer = inputs_of(name, sample, batch, True), real_steps.optimizer_for(model.train())
    yield "step", lambda: real_steps.step(model, labelled, optimizer, dtype)


def decode_ms(model, inputs):
    """At one length of the cache, since cuDNN's attention is slow on each length that it has not met."""

    def work():
        model(input_ids=inputs["input_ids"][:, :1], past_key_values=cache)
        cache.crop(-1)

    with torch.no_grad():
        cache = model.eval()(**inputs, logits_to_keep=1).past_key_values
        return milliseconds(work)


def row_of(run, name, sample, amp, batch, **figures):
    return {"model": name, "sample": sample, "amp": amp, "run": run, "batch": batch, **figures}


def kernels():
    for case in FITTED:
        for run, work in passes(built(case[0]), *case):
            milliseconds(work)
            with torch.profiler.profile() as profiler:
                work()
                torch.cuda.synchronize()
            parts = Counter()
            for event in profiler.events():
                if event.kernels and event.name.startswith("aten::"):
                    parts[part_of(event.name)] += sum(kernel.duration for kernel in event.kernels) / 1000
            yield row_of(run, *case, parts={part: round(ms, 3) for part, ms in parts.items() if part != "optimizer"})


def times():
    for name, sample, amp, batch in JUDGED:
        model = built(name)
        yield row_of("forward", name, sample, amp, 1, ms=milliseconds(next(passes(model, name, sample, amp, 1))[1]))
        for run, work in passes(model, name, sample, amp, batch):
            yield row_of(run, name, sample, amp, batch, ms=milliseconds(work))
    for name in ("opt", "pythia", "olmo2-1b", "llama-8b"):
        model = built(name)
        for batch in (1, 32):
            yield row_of("decode", name, "512", None, batch, ms=decode_ms(model, inputs_of(name, "512", batch, False)))


def memory_of(model, name, sample, batch, amp):
    """Of two steps from an empty cache and a new optimizer, or None if they run out of memory."""
    model.zero_grad()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    try:
        inputs, optimizer = inputs_of(name, sample, batch, True), real_steps.optimizer_for(model)
        for _ in range(2):
            real_steps.step(model, inputs, optimizer, amp)
    except RuntimeError as error:  # cuDNN and cuBLAS have their own words for it
        print(name, batch, str(error)[:60], file=sys.stderr)
        return None
    free, total = torch.cuda.mem_get_info()
    reserved = torch.cuda.memory_reserved()
    return {"allocated": torch.cuda.max_memory_allocated(), "context": total - free - reserved}


def batches():
    """The largest that trains, to within 2%, by bisection below the batch whose tensors would fill the card."""
    for name, sample, amp, batch in JUDGED:
        model, dtype = built(name).train(), amp and getattr(torch, amp)
        small, large = (memory_of(model, name, sample, size, dtype) for size in (batch, 2 * batch))
        each = (large["allocated"] - small["allocated"]) / batch
        filling = batch + (torch.cuda.mem_get_info()[1] - small["allocated"]) / each
        ran, failed, memory, size = 2 * batch, int(1.02 * filling) + 1, large, int(0.88 * filling)
        while failed - ran > max(1, 0.02 * ran):
            if found := memory_of(model, name, sample, size, dtype):
                ran, memory = size, found
            else:
                failed = size
            size = max((ran + failed) // 2, int(0.88 * failed))
        yield row_of("fit", name, sample, amp, ran, failed=failed, **memory)


def measure(path, *parts):
    print(torch.cuda.get_device_properties(0), torch.__version__, torch.backends.cudnn.version())
    with Path(path).open("a", buffering=1) as file:
        for part in parts or ("kernels", "times", "batches"):
            torch.backends.cudnn.benchmark = part != "batches"  # as the forecast assumes; --fit assumes the default
            for row in {"kernels": kernels, "times": times, "batches": batches}[part]():
                print(json.dumps(row), file=file)


def model_of(row):
    """As dldepth takes it."""
    if row["model"] not in CONFIGS:
        return f"torchvision:{row['model']}"
    config_of(row["model"]).save_pretrained(folder := Path(SCRATCH.name, row["model"]))
    return f"hf:{folder}"


def profiled(row, **options):
    return dl_depth.profile(model_of(row), [f"{row['batch']}x{row['sample']}"], amp=row["amp"], **options)


def judge(path, card):
    errors = defaultdict(list)
    for row in map(json.loads, Path(path).read_text().splitlines()):
        if "parts" in row:
            continue
        run, case = row["run"], f"{row['model']} on {row['batch']}x{row['sample']} {row['amp'] or ''}"
        if run == "fit":
            step = profiled(row, fit=card).train_step
            ours, real, is_right = step.largest_batch, row["batch"], step.largest_batch < row["failed"]
            tensors = step.memory.peak_bytes / row["allocated"] - 1
            errors["peak of tensors"].append((tensors, abs(tensors) <= 0.03))
            more = f"tensors {tensors:+.1%}, context {row['context'] / 1e9:.2f} GB"
        else:
            report = profiled(row, hardware=card, train_step=run == "step", decode=run == "decode")
            forecast = {"forward": report, "step": report.train_step, "decode": report.decode}[run].forecast
            ours, real, is_right = forecast.ms, row["ms"], forecast.low_ms <= row["ms"] <= forecast.high_ms
            more = f"{forecast.low_ms:.1f} to {forecast.high_ms:.1f}, launches {forecast.launch_share:.0%}"
            run += ", batch of 1" * (run == "forward" and row["batch"] == 1)
        errors[run].append((ours / real - 1, is_right))
        print(f"{run:20}{case:48}{real:8.1f}{ours:8.1f}{ours / real - 1:+8.1%}{' !'[not is_right]} {more}", flush=True)
    print("\n| Run | Cases | Median error | Least | Most | In range, or trains |\n| --- |" + " ---: |" * 5)
    for run, cases in errors.items():
        signed = [error for error, _ in cases]
        figures = f"{statistics.median(map(abs, signed)):.1%} | {min(signed):+.1%} | {max(signed):+.1%}"
        print(f"| {run} | {len(cases)} | {figures} | {sum(is_right for _, is_right in cases)} |")


if __name__ == "__main__":
    {"measure": measure, "judge": judge}[sys.argv[1]](*sys.argv[2:])
