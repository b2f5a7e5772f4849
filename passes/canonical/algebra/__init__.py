"""Identities of tensor algebra that leave fewer nodes."""

from graphopt import Pass, Phase

from . import (
    activations,
    branches,
    casts,
    chains,
    concats,
    distant_scales,
    elementwise,
    pads,
    products,
    rearrangements,
    regions,
    scales,
    slices,
    splits,
    tables,
    transposes,
    unit_axes,
    views,
)

MERGE_CHAINS = Pass(
    "merge-chains",
    [
        views.merge_views,
        views.reshape_from_the_source,
        views.keep_or_drop_reduced_axes,
        views.reduce_without_squeezing,
        transposes.drop_idle_transpose,
        transposes.merge_transposes,
        rearrangements.merge_rearrangements,
        slices.merge_slices,
        slices.slice_of_concat,
        slices.squeezed_slice_to_gather,
        slices.view_into_gather,
        concats.flatten_concats,
        concats.rejoin_split,
        concats.rejoin_slices,
        casts.merge_casts,
        pads.merge_pads,
    ],
    description="Merge chains of Reshape, Squeeze, Transpose, Slice, Concat, Cast and Pad",
    phase=Phase.CANONICALIZE,
)

FOLD_PADS = Pass(
    "fold-pads",
    [pads.pad_into_window],
    description="Make a Pad part of the Conv or pool that follows",
    phase=Phase.CANONICALIZE,
)

SHORTEN_ACTIVATIONS = Pass(
    "shorten-activations",
    [
        activations.drop_idle_clamp,
        activations.merge_clamps,
        activations.hard_sigmoid,
        activations.scaled_gate,
        activations.unit_clip,
        activations.hard_swish,
    ],
    description="Write clamps, hard sigmoid and hard-swish in their shortest forms",
    phase=Phase.CANONICALIZE,
)

CANCEL_TRANSPOSES = Pass(
    "cancel-transposes",
    [
        regions.cancel_transposes,
        views.merge_views_across_elementwise,
        views.merge_views_across_pad,
        unit_axes.drop_unit_axis,
    ],
    description="Move Transposes and Reshapes through other operators until they cancel or merge",
    phase=Phase.FOLD,
)

SIMPLIFY_ARITHMETIC = Pass(
    "simplify-arithmetic",
    [
        elementwise.swap_choices,
        elementwise.negation_into_sum,
        elementwise.divide_directly,
        elementwise.drop_expand_before_broadcast,
        elementwise.sum_to_mean,
        elementwise.factor_gated_residual,
        chains.merge_steps,
        chains.merge_integer_steps,
        tables.one_hot_product_to_gather,
        tables.apply_to_table,
    ],
    description="Merge chains of constant scales and shifts, and shorten elementwise arithmetic",
    phase=Phase.FOLD,
)

FOLD_SCALES = Pass(
    "fold-scales",
    [
        distant_scales.scale_one_operand,
        scales.into_weights_before,
        scales.into_weights_after,
        scales.into_weights_before_views,
        distant_scales.into_earlier_weights,
        distant_scales.into_later_weights,
    ],
    description="Fold constant scales and shifts into the weights nearby",
    phase=Phase.FOLD,
)

MERGE_PRODUCTS = Pass(
    "merge-products",
    [
        products.add_into_gemm,
        products.transpose_into_gemm,
        products.multiply_without_flattening,
        products.merge_pointwise_conv,
        products.channel_order_into_conv,
        branches.merge_summed_branches,
    ],
    description="Write MatMul with its Add or Transpose as Gemm, and merge Convs in a row or a sum",
    phase=Phase.FOLD,
)

MERGE_PARALLEL = Pass(
    "merge-parallel",
    [branches.merge_parallel_products],
    description="Write MatMuls or Convs that share an input as one, with a Split after it",
    phase=Phase.FOLD,
)

SLICES_TO_SPLIT = Pass(
    "slices-to-split",
    [splits.siblings_to_split],
    description="Write sibling Slices or Gathers as one Split",
    phase=Phase.FOLD,
)

ALGEBRA = [
    MERGE_CHAINS,
    FOLD_PADS,
    SHORTEN_ACTIVATIONS,
    CANCEL_TRANSPOSES,
    SIMPLIFY_ARITHMETIC,
    FOLD_SCALES,
    MERGE_PRODUCTS,
    MERGE_PARALLEL,
    SLICES_TO_SPLIT,
]
