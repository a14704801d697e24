"""What each PyTorch operator is, for every reader of a forward pass.

An operator has one name here, which `name_of` gives for any of its spellings: `F.relu`,
`Tensor.relu_` and `aten.relu.default` are all "relu". Where a torch function and the ATen operator
behind it differ, as `linear` and `addmm` do, a set holds both.

An operator between an input and its scores that is not in `FOLLOWED` is *blind*: gradients may not
show what it does.
"""

from typing import Any


def spelling(function: Any) -> str:
    """The name of a torch function, tensor method or ATen operator, with its underscores."""
    return str(getattr(function, "__name__", "")).partition(".")[0]


def name_of(function: Any) -> str:
    """Its name in the sets below."""
    return spelling(function).strip("_")


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Layers of weights

CONVOLUTIONS = _names("conv1d conv2d conv3d convolution")
LAYERS = CONVOLUTIONS | _names("linear matmul mm mv addmm einsum")
#: Linear as long as only one of their arguments depends on the input.
PRODUCTS = LAYERS | _names("mul bmm dot baddbmm addmv")
BATCH_NORMS = _names(
    "batch_norm native_batch_norm cudnn_batch_norm native_batch_norm_legit_no_training"
)
#: Linear in their first argument, and batch norm only where it uses its running statistics.
SCALINGS = BATCH_NORMS | {"div"}

# Moving values about

#: They say only whether a value is a finite number.
NUMBER_TESTS = _names("isnan isinf isfinite isneginf isposinf")
#: Those, and the operators whose result depends on their arguments' shapes alone.
CONSTANT = NUMBER_TESTS | _names(
    """empty_like zeros_like ones_like full_like rand_like randn_like new_empty new_zeros new_ones
    new_full new_empty_strided sym_size sym_stride sym_numel is_same_size"""
)
#: They give values the shape that their second argument lists.
RESHAPES = _names("view unsafe_view reshape")
#: They keep every value, in its order.
COPIES = RESHAPES | _names(
    """view_as reshape_alias flatten squeeze unsqueeze alias detach clone contiguous to_copy copy
    lift_fresh lift_fresh_copy"""
)
#: They also reorder or repeat values.
LAYOUTS = COPIES | _names("expand expand_as repeat transpose permute t")
#: They pick values by position.
LOOKUPS = _names("getitem index unsafe_index index_select gather take_along_dim embedding")
#: Tensor methods that convert to floating point or to a given type, and to whole numbers.
CASTS = _names("float double half bfloat16 to type type_as")
INTEGER_CASTS = _names("int long short char byte")
#: Tensor methods through which values leave PyTorch without passing its dispatcher.
EXITS = _names("numpy array tolist dlpack")

# Linear operators

SUMS = _names("add radd sub rsub sum mean")
JOINS = _names("cat stack")
AVERAGE_POOLS = _names("avg_pool2d avg_pool3d adaptive_avg_pool2d adaptive_avg_pool3d")
#: Linear in all of their floating-point arguments at once.
LINEAR = (LAYOUTS | LOOKUPS | SUMS | JOINS | AVERAGE_POOLS) | _names(
    """as_strided slice select narrow split split_with_sizes unsafe_split unbind flip roll unfold
    diagonal tril triu im2col col2im pixel_shuffle pixel_unshuffle channel_shuffle index_put
    index_add index_copy scatter scatter_add slice_scatter select_scatter masked_fill where fill
    zero constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d neg cumsum upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_nearest_exact2d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d upsample_bilinear2d_aa upsample_bicubic2d_aa"""
)

#: Those of them whose every result is a sum of its arguments' values, with no weight below zero.
NONNEGATIVE = (LAYOUTS | LOOKUPS | JOINS | AVERAGE_POOLS) - {"embedding"} | _names(
    """sum mean cumsum slice select narrow split split_with_sizes unsafe_split unbind flip roll
    unfold diagonal tril triu im2col col2im pixel_shuffle pixel_unshuffle channel_shuffle
    slice_scatter select_scatter reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_nearest_exact2d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bilinear2d_aa"""
)

# Continuous nonlinear operators

#: Like a ReLU, with a rounded corner.
SMOOTH_RELUS = _names("gelu silu mish hardswish elu celu selu")
ACTIVATIONS = SMOOTH_RELUS | _names(
    """relu relu6 leaky_relu prelu prelu_kernel hardtanh hardsigmoid sigmoid special_expit
    log_sigmoid tanh softplus"""
)
CLAMPS = _names("clamp clip clamp_min clamp_max maximum minimum")
#: Other functions of one value that an activation can be built from.
CURVES = _names("abs erf exp square pow")
#: Infinitely steep at zero.
LOGS_AND_ROOTS = _names("log log10 sqrt")
#: The largest or the least value along some axes.
EXTREMES = _names("max amax min amin")
MAX_POOLS = _names(
    """max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d
    adaptive_max_pool3d"""
)
SOFTMAXES = _names("softmax safe_softmax")
#: They keep the order of a row of scores.
SQUASHES = SOFTMAXES | _names("log_softmax sigmoid")
#: Flat far from zero, so that on large values they act as a step.
SATURATING = SOFTMAXES | _names("sigmoid tanh")
#: With the gradient that autograd gives. Those that also return positions are blind in those.
CONTINUOUS = (ACTIVATIONS | CLAMPS | CURVES | LOGS_AND_ROOTS | EXTREMES | MAX_POOLS) | _names(
    """rrelu_with_noise glu softshrink log_sigmoid_forward erfc exp2 expm1 log2 log1p logit rsqrt
    reciprocal sin cos atan asin acos sinh cosh asinh hypot lerp addcmul addcdiv xlogy logaddexp
    logsumexp aminmax prod cumprod var std var_mean std_mean linalg_vector_norm norm cdist_forward
    euclidean_dist trilinear native_layer_norm native_group_norm native_batch_norm_legit
    fused_rms_norm native_dropout nan_to_num grid_sampler_2d cudnn_grid_sampler
    affine_grid_generator fft_r2c fft_c2r fft_c2c view_as_real view_as_complex complex conj
    mkldnn_rnn_layer cudnn_rnn thnn_fused_lstm_cell thnn_fused_gru_cell native_multi_head_attention
    transformer_encoder_layer_fwd scaled_dot_product_flash_attention_for_cpu
    scaled_dot_product_flash_attention scaled_dot_product_efficient_attention
    scaled_dot_product_cudnn_attention"""
)
FOLLOWED = LINEAR | PRODUCTS | SCALINGS | SQUASHES | CONTINUOUS

# Blind operators

#: The name for a conversion from floating point to whole numbers or truth values.
CAST = "a cast to whole numbers"
#: The name for a sigmoid, tanh or softmax that is so steep that it acts as a step.
SATURATION = "saturation"
#: The name for a gradient that is not, or cannot be shown to be, what the arithmetic implies.
ALTERED = "an altered gradient"
#: The name for rounding that takes a quantised model far from its float twin.
COARSE = "coarse quantisation"
#: The name for a Python `if` on a value.
BRANCH = "a branch in Python"
#: The name for values that leave PyTorch.
ESCAPE = "code outside PyTorch"

#: Staircases, which a gradient can pass straight through.
STEPS = _names("round floor ceil trunc") | {CAST}
#: A single step, where a value crosses a threshold.
THRESHOLDS = _names("sign heaviside gt ge lt le")
#: For each comparison, the sign of `a - b` at which it holds. Equal values are taken for maxima.
COMPARISONS = {"gt": 1, "ge": 1, "greater": 1, "eq": 1, "lt": -1, "le": -1, "less": -1, "ne": -1}
#: They return positions, chosen by the rank of the values there.
RANKINGS = _names("argmax argmin max min topk sort argsort")
#: They make a discrete choice, which the search can soften or flip.
CHOICES = RANKINGS.union(COMPARISONS, ["sign", "median", "kthvalue", SATURATION])

#: Every elementwise function that can be a hidden unit's activation.
UNIT_FUNCTIONS = ACTIVATIONS | CLAMPS | CURVES | THRESHOLDS | {"threshold"}
