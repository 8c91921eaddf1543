# The models that replay.py follows through the history of public repositories on GitHub.
#
#   set         `development` is for debugging the gate. `held-out` is only for measuring it.
#   revisions   What `git log` is given (default: HEAD)
#   paths       The files and folders that are copied from each commit (default: all)
#   touching    Only commits that touch one of these count (default: `paths`)
#   every       Only every Nth of those commits is taken, from the oldest on (default: 1)
#   preload     Slow packages, which are imported once and not in each step
#   wrapper     A Python file, relative to this one, that is copied into each tree for `model` to name
#   models      Entries as in dldepth.yaml, of which each commit takes the first that runs. `input` is a list, and
#               integers in it are drawn below 16. An argument that is an object is {call: MODULE:NAME, args: ...}.
#
# The packages that they need, besides dldepth's extras, for `pip install --no-deps --target FOLDER`:
#
#   einops einx frozendict loguru entmax torch-einops-utils ema-pytorch lion-pytorch pytorch-fid scipy
#   tiktoken numba llvmlite more-itertools ffmpeg-python future pretrainedmodels munch efficientnet-pytorch

nanoGPT:
  repository: karpathy/nanoGPT
  set: development
  revisions: 3adf61e1
  paths: [model.py]
  models:
    - model: model:GPT
      input: [2x8:int64, 2x8:int64]
      args:
        config:
          call: model:GPTConfig
          args: {block_size: 16, vocab_size: 32, n_layer: 2, n_head: 2, n_embd: 16, dropout: 0.1}

denoising-diffusion-pytorch:
  repository: lucidrains/denoising-diffusion-pytorch
  set: development
  revisions: faed4db
  paths: [denoising_diffusion_pytorch]
  touching: [denoising_diffusion_pytorch/denoising_diffusion_pytorch.py]
  every: 2
  preload:
    [einops.layers.torch, torchvision, "accelerate:Accelerator", ema_pytorch, pytorch_fid.fid_score, scipy.optimize]
  models:
    - model: denoising_diffusion_pytorch:GaussianDiffusion
      input: [2x3x8x8]
      args:
        model: &unet {call: "denoising_diffusion_pytorch:Unet", args: {dim: 32, dim_mults: [1, 2]}}
        image_size: 8
        timesteps: 100
    - model: denoising_diffusion_pytorch:GaussianDiffusion
      input: [2x3x8x8]
      args:
        model: {call: "denoising_diffusion_pytorch:Unet", args: {dim: 32, dim_mults: [1, 2], full_attn: [false, true]}}
        image_size: 8
        timesteps: 100
    - model: denoising_diffusion_pytorch:GaussianDiffusion
      input: [2x3x8x8]
      args: {denoise_fn: *unet, image_size: 8, timesteps: 100}
    - model: denoising_diffusion_pytorch:GaussianDiffusion
      input: [2x3x8x8]
      args: {denoise_fn: *unet, timesteps: 100}

minGPT:
  repository: karpathy/minGPT
  set: held-out
  revisions: 37baab7
  paths: [mingpt]
  touching: [mingpt/model.py]
  models:
    - model: mingpt.model:GPT
      input: [2x8:int64, 2x8:int64]
      args:
        config:
          call: mingpt.model:GPTConfig
          args: &gpt {vocab_size: 32, block_size: 16, n_layer: 2, n_head: 2, n_embd: 16}
    - model: mingpt.model:GPT
      input: [2x8:int64, 2x8:int64]
      args:
        config:
          call: mingpt.utils:CfgNode
          args: {<<: *gpt, name: null, model_type: null, embd_pdrop: 0.1, resid_pdrop: 0.1, attn_pdrop: 0.1}

vit-pytorch:
  repository: lucidrains/vit-pytorch
  set: held-out
  revisions: 69d24fe
  paths: [vit_pytorch]
  touching: [vit_pytorch/vit.py, vit_pytorch/vit_pytorch.py]
  preload: [einops.layers.torch, torchvision]
  models:
    - model: vit_pytorch:ViT
      input: [2x3x20x20]
      args:
        <<: &vit {image_size: 20, patch_size: 4, num_classes: 10, dim: 16, depth: 2, heads: 2, mlp_dim: 32}
        dropout: 0.1
        emb_dropout: 0.1
    - {model: "vit_pytorch:ViT", input: [2x3x20x20], args: *vit}
    - {model: "vit_pytorch:ViT", input: [1x3x20x20], args: *vit}

x-transformers:
  repository: lucidrains/x-transformers
  set: held-out
  revisions: 9252ed7
  paths: [x_transformers]
  touching: [x_transformers/x_transformers.py, x_transformers/attend.py]
  every: 5
  preload: [einops.layers.torch, einx, loguru, entmax]
  models:
    - model: x_transformers:TransformerWrapper
      input: [2x8:int64]
      args:
        num_tokens: 32
        max_seq_len: 16
        attn_layers:
          call: x_transformers:Decoder
          args: {dim: 32, depth: 2, heads: 2, attn_dropout: 0.1, ff_dropout: 0.1, ff_glu: true, rotary_pos_emb: true}
    - model: x_transformers:TransformerWrapper
      input: [2x8:int64]
      args:
        num_tokens: 32
        max_seq_len: 16
        attn_layers: {call: "x_transformers:Decoder", args: {dim: 32, depth: 2, heads: 2}}

vector-quantize-pytorch:
  repository: lucidrains/vector-quantize-pytorch
  set: held-out
  revisions: 0d7d1aa
  paths: [vector_quantize_pytorch]
  touching: [vector_quantize_pytorch/vector_quantize_pytorch.py]
  every: 2
  preload: [einops.layers.torch, einx]
  models:
    - model: vector_quantize_pytorch:VectorQuantize
      input: [2x12x16]
      args: {dim: 16, codebook_size: 8, codebook_dim: 8}
    - {model: "vector_quantize_pytorch:VectorQuantize", input: [2x12x16], args: {dim: 16, codebook_size: 8}}
    - {model: "vector_quantize_pytorch:VectorQuantize", input: [2x12x16], args: {dim: 16, n_embed: 8}}

attention-is-all-you-need-pytorch:
  repository: jadore801120/attention-is-all-you-need-pytorch
  set: held-out
  revisions: 132907d
  paths: [transformer]
  touching: [transformer/Models.py, transformer/Layers.py, transformer/SubLayers.py, transformer/Modules.py]
  models:
    - model: transformer.Models:Transformer
      input: [2x8:int64, 2x8:int64]
      args:
        <<: &sizes {n_src_vocab: 32, n_layers: 2, n_head: 2, d_word_vec: 16, d_model: 16, d_k: 8, d_v: 8}
        n_trg_vocab: 32
        src_pad_idx: 0
        trg_pad_idx: 0
        d_inner: 32
        trg_emb_prj_weight_sharing: false
        emb_src_trg_weight_sharing: false
    - model: transformer.Models:Transformer
      input: [2x8:int64, 2x8:int64, 2x8:int64, 2x8:int64]
      args: {<<: *sizes, n_tgt_vocab: 32, len_max_seq: 16, d_inner: 32}
    - model: transformer.Models:Transformer
      input: [2x2x8:int64, 2x2x8:int64]  # each is unpacked into tokens and positions
      args: {<<: *sizes, n_tgt_vocab: 32, n_max_seq: 16, d_inner_hid: 32}

EfficientNet-PyTorch:
  repository: lukemelas/EfficientNet-PyTorch
  set: held-out
  revisions: 7e8b0d3
  paths: [efficientnet_pytorch]
  touching: [efficientnet_pytorch/model.py, efficientnet_pytorch/utils.py]
  models:
    - model: efficientnet_pytorch:EfficientNet.from_name
      input: [2x3x64x64]
      args:
        model_name: efficientnet-b0
        <<: &narrow {width_coefficient: 0.1, depth_coefficient: 0.3, num_classes: 10}
    - model: efficientnet_pytorch:EfficientNet.from_name
      input: [2x3x64x64]
      args: {model_name: efficientnet-b0, override_params: *narrow}

whisper:
  repository: openai/whisper
  set: held-out
  revisions: c0d2f62
  paths: [whisper]
  touching: [whisper/model.py, whisper/__init__.py]
  preload: [numba, tiktoken, ffmpeg, "transformers:GPT2TokenizerFast"]
  models:
    - model: whisper.model:Whisper
      input: [2x8x16, 2x6:int64]
      args:
        dims:
          call: whisper.model:ModelDimensions
          args: {
            n_mels: 8, n_audio_ctx: 8, n_audio_state: 16, n_audio_head: 2, n_audio_layer: 2,
            n_vocab: 32, n_text_ctx: 8, n_text_state: 16, n_text_head: 2, n_text_layer: 2,
          }

segmentation_models.pytorch:
  repository: qubvel-org/segmentation_models.pytorch
  set: held-out
  revisions: e5d3db2..5006616  # older ones need an older timm
  paths: [segmentation_models_pytorch]
  touching:
    - segmentation_models_pytorch/base
    - segmentation_models_pytorch/decoders/unet
    - segmentation_models_pytorch/encoders/__init__.py
    - segmentation_models_pytorch/encoders/_base.py
    - segmentation_models_pytorch/encoders/mobilenet.py
  preload: [timm, pretrainedmodels, "huggingface_hub:PyTorchModelHubMixin"]
  models:
    - model: segmentation_models_pytorch:Unet
      input: [2x3x32x32]
      args: {encoder_name: mobilenet_v2, encoder_weights: null, encoder_depth: 3, decoder_channels: [16, 8, 8]}

CLIP:
  repository: openai/CLIP
  set: held-out
  revisions: d05afc4
  paths: [clip/model.py, model.py]
  models:
    - model: clip.model:CLIP
      input: [2x3x16x16, 2x8:int64]
      args: &clip {
        embed_dim: 16, image_resolution: 16, vision_layers: 1, vision_width: 64, vision_patch_size: 8,
        context_length: 8, vocab_size: 32, transformer_width: 16, transformer_heads: 2, transformer_layers: 2,
      }
    - {model: "model:CLIP", input: [2x3x16x16, 2x8:int64], args: *clip}
