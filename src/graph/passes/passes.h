// The passes over a model, in the order in which they run. Each keeps the outputs' values.
#pragma once

#include "graph/indexing.h"

namespace warpfold::graph {

void remove_dead_nodes(Graph& graph);

/// Has each product or convolution of quantised values sum the products of their codes, and scale
/// that. A product with other quantised weights decodes them as it reads, so that they stay small.
/// It first folds the constants that have one element.
void multiply_codes(Graph& graph, const Target& target);

/// Evaluates the small formulas that depend on constants alone, marks the other such nodes to be
/// run once, and writes constants with one element as literals.
void fold_constants(Graph& graph, bool only_scalars = false);

/// With `math=bf16` on a CPU that has the instruction: rounds a value where it is made, if only
/// products with weights read it.
void round_operands(Graph& graph, const Target& target);

/// Moves elementwise formulas into those that read them, wherever no work is repeated. Products
/// and windows take none yet.
void inline_formulas(Graph& graph);

/// Moves an elementwise formula that follows a concatenation ahead of it, into the parts, if they
/// can all take it as an epilogue.
void distribute_over_concats(Graph& graph);

/// Where one of these integer sums is scaled, given a bias and quantised again, does all that with
/// one multiply-add. multiply_codes uses it for the sums that it makes of floats' products.
void fold_requantization(Graph& graph, const ValueSet& sums, const Target& target);

/// Turns each chain of sums and products with per-channel constants, such as a bias and a batch
/// normalisation, into one multiply-add. It rounds differently, and so is only for `math=fast`.
void fold_affine_chains(Graph& graph);

/// Makes an elementwise formula the epilogue of the reduction that it follows, also through a
/// reshape or a transpose.
void fuse_epilogues(Graph& graph);

/// Reorders the axes of the values between convolutions as the target prefers.
void choose_layouts(Graph& graph, const Target& target);

/// Inlines cheap elementwise work into the product or window that reads it, and transposed views
/// into products.
void fuse_prologues(Graph& graph);

/// On a CPU, stores as bf16 the large f32 weights of a product of few rows, if that changes none.
void narrow_weights(Graph& graph, const Target& target);

/// On a CPU, has the convolutions and pools that lead up to a stride take large images a band of
/// rows at a time.
void cut_into_bands(Graph& graph, const Target& target);

/// A value that has no memory of its own.
struct Place : Strided {
  Tensor root;
};

/// The value that holds this one's memory.
Tensor root_of(const Tensor& value, const ValueMap<Place>& places);
/// Has a root, and all that lies inside it, take the memory of another.
void store_over(const Tensor& root, const Tensor& other, ValueMap<Place>& places);

/// Removes the views and the concatenations that need no copy, by putting values inside each other.
/// Afterwards each output is a root of its own, which nodes write.
ValueMap<Place> place_values(Graph& graph, const Target& target);

/// Puts a product, and the formulas between it and a later one, in the later one's group, if the
/// automatic schedule can then do without storing it. Attention is such a chain.
void group_sweeps(Graph& graph, const ValueMap<Place>& places, const Target& target);

/// Puts each formula that only one call reads in that call's group. The automatic schedule then
/// decides which of them share a kernel.
void group_formulas(Graph& graph, const ValueMap<Place>& places);

/// Has the nodes write each next value of the state straight over the old one wherever nothing can
/// then read the wrong one, and adds a copy at the end for the others. Afterwards the state is
/// among the inputs alone.
void update_state_in_place(Graph& graph, ValueMap<Place>& places, const Target& target);

}  // namespace warpfold::graph
