"""The operators that hold no MACs, by kind. Anything else needs a rule, or makes the count incomplete.

Names are torch's, without `aten::`, the overload or the underscore of an in-place form. Operators that torch
tags as views, pointwise or reductions need no entry. Composite operators need one only to be kept whole.
"""

from dl_depth.graph import Kind


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Made from nothing but a shape, which may be borrowed from a tensor.
FACTORIES = names("""
    arange range linspace logspace eye scalar_tensor empty empty_strided empty_permuted zeros ones full
    rand randn randint randperm empty_like zeros_like ones_like full_like rand_like randn_like randint_like
    new_empty new_empty_strided new_zeros new_ones new_full tril_indices triu_indices fft_fftfreq fft_rfftfreq
    bartlett_window blackman_window hamming_window hann_window kaiser_window _efficientzerotensor
    _empty_affine_quantized _empty_per_channel_affine_quantized empty_quantized _new_zeros_with_same_feature_meta
""")
UNINITIALISED = names("empty empty_strided empty_permuted empty_like new_empty new_empty_strided")

# In place, these replace what the tensor held without reading it.
OVERWRITES = names("copy fill zero normal uniform bernoulli random exponential cauchy log_normal geometric set")

# Change or ask about a tensor's description, and never touch its elements.
METADATA = names("""
    set resize resize_as _unsafe_view unsafe_split unsafe_split_with_sizes lift lift_fresh detach record_stream
    is_same_size is_set_to is_pinned is_coalesced dense_dim sparse_dim _nnz _dimI _dimV qscheme q_scale q_zero_point
    q_per_channel_axis _has_same_storage_numel _assert_tensor_metadata _fused_sdp_choice sym_size sym_stride sym_numel
    sym_storage_offset sym_is_contiguous is_contiguous size stride numel dim storage_offset _cudnn_rnn_flatten_weight
""")
ASSERTIONS = names("_assert_async _assert_scalar _linalg_check_errors _print")

# Their result's shape, or a Python value, depends on the elements of the named arguments (all, if none is named).
READS_VALUES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(
        names("""
            _local_scalar_dense equal allclose nonzero unique_dim _unique _unique2 unique_consecutive
            unique_dim_consecutive bincount _to_sparse _to_sparse_csr _nested_tensor_from_mask
            _nested_tensor_from_mask_left_aligned torchvision::nms torchvision::qnms
        """),
        (),
    ),
    "masked_select": ("mask",),
    "_pack_padded_sequence": ("lengths",),
    "_pad_packed_sequence": ("batch_sizes",),
    "tensor_split": ("tensor_indices_or_sections",),
}

SELECTOR_ARGUMENTS = names("index indices mask condition rois lengths offsets batch_sizes repeats")

# Integer results of these are computed indices, whatever they were computed from.
FINDS_INDICES = names("""
    argmax argmin sort topk kthvalue mode median nanmedian max min cummax cummin nonzero nonzero_static bucketize
    searchsorted bincount histc multinomial unique_dim _unique _unique2 unique_consecutive
""")
COMPARISONS = names("eq ne lt le gt ge isnan isinf isposinf isneginf isin signbit any all")

_BY_KIND = {
    Kind.SUM: "add sub rsub lerp _add_relu quantized::add quantized::add_relu",
    Kind.MULTIPLY: "mul div quantized::mul quantized::mul_relu",
    Kind.CONCAT: "cat stack _stack block_diag quantized::cat quantized::cat_relu",
    Kind.ACTIVATION: """
        relu relu6 gelu silu mish elu celu selu prelu _prelu_kernel leaky_relu rrelu_with_noise hardtanh hardswish
        hardsigmoid hardshrink softshrink softplus threshold sigmoid log_sigmoid_forward tanh glu softmax log_softmax
        _softmax _log_softmax _safe_softmax _masked_softmax clamp clamp_min clamp_max maximum minimum fmax fmin abs
        exp expm1 exp2 log log1p log2 log10 sin cos tan atan erf erfc pow sqrt rsqrt reciprocal sign sgn heaviside
        quantized::relu6 quantized::celu quantized::elu quantized::hardswish quantized::leaky_relu quantized::prelu
        quantized::sigmoid quantized::softmax quantized::threshold quantized::clamp
    """,
    Kind.NORM: """
        batch_norm instance_norm layer_norm group_norm rms_norm native_batch_norm native_layer_norm native_group_norm
        _native_batch_norm_legit _native_batch_norm_legit_no_training _batch_norm_no_update _batch_norm_with_update
        cudnn_batch_norm miopen_batch_norm _fused_rms_norm batch_norm_elemt quantized_batch_norm quantized::batch_norm
        quantized::batch_norm1d quantized::batch_norm2d quantized::batch_norm3d quantized::batch_norm2d_relu
        quantized::batch_norm3d_relu quantized::group_norm quantized::instance_norm quantized::layer_norm
    """,
    Kind.POOL: """
        max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d max_pool2d_with_indices
        max_pool3d_with_indices adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d
        _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d fractional_max_pool2d fractional_max_pool3d
        quantized_max_pool1d quantized_max_pool2d quantized_max_pool3d quantized::max_pool1d quantized::max_pool2d
        mkldnn_max_pool2d mkldnn_max_pool3d mkldnn_adaptive_avg_pool2d
    """,
    Kind.RESIZE: """
        upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
        _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
        _upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa pixel_shuffle pixel_unshuffle
        max_unpool2d max_unpool3d
    """,
    Kind.GATHER: """
        embedding embedding_bag _embedding_bag _embedding_bag_forward_only index _unsafe_index index_select gather
        take masked_select quantized::embedding_byte quantized::embedding_4bit
        quantized::embedding_bag_byte quantized::embedding_bag_4bit
    """,
    Kind.REDUCE: """
        sum nansum mean prod amax amin aminmax max min argmax argmin var std var_mean std_mean logsumexp any all norm
        linalg_vector_norm count_nonzero median nanmedian mode kthvalue
    """,
    Kind.VIEW: """
        reshape contiguous clone _to_copy copy _unsafe_view _reshape_copy _lazy_clone unsafe_split
        unsafe_split_with_sizes lift lift_fresh lift_fresh_copy detach set resize resize_as _pin_memory
        _to_dense _to_sparse _to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc _coalesce _coalesced to_mkldnn
        to_padded_tensor quantize_per_tensor quantize_per_channel quantize_per_tensor_dynamic dequantize int_repr
        _make_per_tensor_quantized_tensor _make_per_channel_quantized_tensor quantized::dropout
    """,
    Kind.OTHER: """
        pad constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
        replication_pad3d im2col col2im channel_shuffle roll flip rot90 repeat repeat_interleave tril triu diag_embed
        trace one_hot cumsum cumprod cummax cummin logcumsumexp _logcumsumexp sort topk bucketize searchsorted histc
        histogram isin nonzero_static multinomial masked_fill masked_scatter index_put _index_put_impl
        _unsafe_index_put index_add index_copy index_fill index_reduce put scatter scatter_add scatter_reduce
        segment_reduce slice_scatter select_scatter diagonal_scatter as_strided_scatter eq ne lt le gt ge floor_divide
        gcd lcm copysign xlogy complex polar linalg_cross renorm embedding_renorm dist _weight_norm_interface
        native_dropout _fused_dropout poisson binomial _standard_gamma _sample_dirichlet normal_functional
        grid_sampler grid_sampler_2d grid_sampler_3d cudnn_grid_sampler _fft_c2c _fft_c2r _fft_r2c
        mse_loss huber_loss smooth_l1_loss soft_margin_loss multi_margin_loss multilabel_margin_loss_forward
        binary_cross_entropy binary_cross_entropy_with_logits nll_loss_forward nll_loss2d_forward _ctc_loss
        _is_all_true _is_any_true _pack_padded_sequence _pad_packed_sequence _sparse_sum _sparse_softmax sparse_mask
        _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors sparse_compressed_tensor
        _nested_tensor_from_tensor_list _nested_from_padded q_per_channel_scales q_per_channel_zero_points
        fake_quantize_per_channel_affine_cachemask fake_quantize_per_tensor_affine_cachemask
        _fake_quantize_per_tensor_affine_cachemask_tensor_qparams _fake_quantize_learnable_per_channel_affine
        _fake_quantize_learnable_per_tensor_affine _fused_moving_avg_obs_fq_helper _aminmax
        quantized::add_scalar quantized::mul_scalar quantized::add_scalar_relu quantized::mul_scalar_relu
        quantized::linear_unpack quantized::embedding_bag_unpack
        __lshift__ __rshift__ __ilshift__ __irshift__
        torchvision::roi_align torchvision::roi_pool torchvision::ps_roi_align torchvision::ps_roi_pool
        torchvision::qroi_align torchvision::box_iou_rotated
    """,
}
KINDS: dict[str, Kind] = {
    **dict.fromkeys(FACTORIES | OVERWRITES | METADATA | ASSERTIONS, Kind.OTHER),
    **dict.fromkeys(READS_VALUES.keys() - {"tensor_split"}, Kind.OTHER),
    **{name: kind for kind, text in _BY_KIND.items() for name in text.split()},
}

# Derivatives of free operators, which a forward pass runs when it calls autograd itself.
FREE_DERIVATIVES = r"(?!.*(conv|linear|matmul|attention|rnn|lstm|gru|_mm|dist)).*_backward(_data|_jvp)?"
# Operators that only mark time or order.
FREE_NAMESPACES = ("profiler::", "prim::", "streams::")
