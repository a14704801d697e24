"""The PyTorch operators whose effect the search follows, by their names in ATen.

Any other operator between an input and its scores is *blind*: gradients may not show what it does.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: Their result depends on their arguments' shapes alone, or says only whether a value is a number.
CONSTANT = _names(
    """empty_like zeros_like ones_like full_like rand_like randn_like new_empty new_zeros new_ones
    new_full new_empty_strided isnan isinf isfinite isneginf isposinf sym_size sym_stride sym_numel
    is_same_size"""
)
#: They copy values, or lay them out anew.
COPIES = _names(
    """view _unsafe_view reshape _reshape_alias alias detach clone contiguous _to_copy copy squeeze
    unsqueeze lift_fresh lift_fresh_copy"""
)
#: Linear in all of their floating-point arguments at once.
LINEAR = COPIES | _names(
    """expand permute transpose t as_strided slice select narrow split split_with_sizes unsafe_split
    unbind cat stack flip roll repeat unfold diagonal tril triu im2col col2im pixel_shuffle
    pixel_unshuffle channel_shuffle index index_select gather embedding index_put index_add
    index_copy scatter scatter_add slice_scatter select_scatter masked_fill where fill zero
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d add sub rsub neg sum mean cumsum avg_pool2d avg_pool3d
    _adaptive_avg_pool2d _adaptive_avg_pool3d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d _upsample_nearest_exact2d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"""
)
#: Linear as long as only one of their arguments depends on the input.
PRODUCTS = _names("mul mm bmm mv dot addmm baddbmm addmv convolution _convolution")
#: Linear in their first argument, and batch norm only where it uses its running statistics.
SCALINGS = _names("div native_batch_norm cudnn_batch_norm _native_batch_norm_legit_no_training")
#: They keep the order of a row of scores.
SQUASHES = _names("_softmax _safe_softmax _log_softmax sigmoid")
#: Continuous, with the gradient that autograd gives. Those that also return positions are blind
#: in those.
CONTINUOUS = _names(
    """relu leaky_relu _prelu_kernel rrelu_with_noise hardtanh clamp clamp_min clamp_max gelu silu
    mish hardswish hardsigmoid elu celu glu softplus softshrink log_sigmoid_forward tanh erf erfc
    abs exp exp2 expm1 log log2 log10 log1p logit sqrt rsqrt pow reciprocal sin cos atan asin acos
    sinh cosh asinh hypot lerp addcmul addcdiv xlogy logaddexp logsumexp maximum minimum amax amin
    aminmax max min prod cumprod var std var_mean std_mean linalg_vector_norm norm _cdist_forward
    _euclidean_dist _trilinear max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d
    adaptive_max_pool3d native_layer_norm native_group_norm _native_batch_norm_legit _fused_rms_norm
    native_dropout nan_to_num grid_sampler_2d cudnn_grid_sampler affine_grid_generator _fft_r2c
    _fft_c2r _fft_c2c view_as_real view_as_complex complex _conj mkldnn_rnn_layer _cudnn_rnn
    _thnn_fused_lstm_cell _thnn_fused_gru_cell _native_multi_head_attention
    _transformer_encoder_layer_fwd _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_cudnn_attention"""
)
FOLLOWED = LINEAR | PRODUCTS | SCALINGS | SQUASHES | CONTINUOUS

#: The name for a conversion from floating point to whole numbers or truth values.
CAST = "a cast to whole numbers"
#: The name for a sigmoid, tanh or softmax that is so steep that it acts as a step.
SATURATION = "saturation"
#: Blind, but a gradient can pass straight through them.
STEPS = _names("round floor ceil trunc") | {CAST}
#: Blind, but they make a choice that `search.relaxation` can soften and `search.gates` can attack.
CHOICES = _names("gt ge lt le eq ne sign argmax argmin max min topk sort median kthvalue") | {
    SATURATION
}
#: The name for a gradient that is not, or cannot be shown to be, what the arithmetic implies.
ALTERED = "an altered gradient"
#: The name for a Python `if` on a value.
BRANCH = "a branch in Python"
#: The name for values that leave PyTorch.
ESCAPE = "code outside PyTorch"
