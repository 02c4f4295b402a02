// Decides which reductions are tiled as products, and rewrites each as a product of two matrices.
#include "schedules/automatic/products/products.h"

#include <algorithm>

#include "arith/simplify.h"
#include "ir/target_info.h"
#include "schedules/automatic/products/held.h"
#include "schedules/automatic/products/layout.h"
#include "schedules/automatic/products/nest.h"
#include "schedules/automatic/products/quantized.h"
#include "schedules/tiling/loops.h"
#include "scheduling/lower/placement.h"
#include "scheduling/reads.h"
#include "tensor/index.h"
#include "tensor/shapes.h"

namespace warpfold::ops {
namespace {

using scheduling::Key;
using scheduling::Node;
using scheduling::reads_of;
using tensor::Definition;

constexpr int gpu_vector = 4;  // Elements.
constexpr int cpu_steps = 4;   // Of the depth, in an unrolled loop.
// Two of a GPU's largest tiles, which are too few to fill it.
constexpr std::int64_t few_gpu_rows = 256;
// Below this depth, a product with little to reuse is faster with a thread or a lane per result.
constexpr std::int64_t least_deep = 32;
// A shallower product would give a matrix unit more zeros than terms.
constexpr std::int64_t least_for_unit = 8;
constexpr std::int64_t largest_tiled_size = 1 << 30;
// A long, skinny product with up to this depth is faster as an elementwise kernel.
constexpr std::int64_t few_cpu_terms = 8;
// This many results leave most of a GPU's smallest tile idle.
constexpr std::int64_t few_gpu_results = 128;
// The registers that a term needs when it is not one multiply-add, when it has several values, and
// when its factor is gathered with tests for padding.
constexpr int term_registers = 4;
constexpr int tuple_registers = 3;
constexpr int gather_registers = 8;

// A run-time size counts as large.
std::int64_t count_of(const AxisList& axes) {
  return std::min(size_of(axes).constant().value_or(Count::unbounded), Count::unbounded);
}

bool is_skinny(const MatchedProduct& product) {
  return std::min(count_of(product.left.axes), count_of(product.right.axes)) <= most_skinny;
}

bool is_ordered(const Definition& stage) {
  return stage.reduction->combiner->symmetry == Symmetry::ordered;
}

// Whether a row kernel could share the pass over a matrix-vector product's matrix with the stage
// that computes it or another that reads it, or could broadcast the result along its rows.
bool could_share_rows(const Stages& stages, const Node& node, const Factor& matrix) {
  const Key source = tensor::tensor_of(matrix.read).definition();
  const auto broadcasts = [&](const Node& reader) {
    return !reader.inlined && !reader.definition.reduction &&
           reader.definition.shape.size() > node.definition.shape.size() &&
           !reads_of(reader.definition, node.key).empty();
  };
  return !source->is_input() || stages.count_reads(source) > 1 ||
         std::ranges::any_of(stages.nodes(), broadcasts);
}

bool has_contiguous_columns(const Node& node, const AxisList& columns) {
  const std::vector<Var>& axes = node.definition.axes;
  return ContiguousRun(Tensor(node.key, 0)({axes.begin(), axes.end()}), columns).spans_axes;
}

// For a product with one row, which reads each element of its right factor just once.
bool suits_vector_tiles(const Context& context, const Stages& stages, const Node& node,
                        const MatchedProduct& product) {
  const auto& [definition, vector, matrix, depth] = product;
  // With one column too it is a batch of dot products. Only a row kernel shares out a few long
  // ones.
  const bool has_work_to_share =
      count_of(matrix.axes) > 1 ||
      (!vector.axes.empty() &&
       tensor::element_count(definition.shape).constant().value_or(Count::unbounded) >=
           context.target.multiprocessors());
  if (!has_work_to_share || count_of(depth) < least_deep || !matrix.read.defined() ||
      matrix.slides || is_ordered(definition) || could_share_rows(stages, node, matrix)) {
    return false;
  }
  // Every variant must pack a constant alike.
  return !matrix.along_depth || context.constants.has(tensor::tensor_of(matrix.read)) ||
         context.choices.holds(size_of(depth) >= least_deep);
}

bool suits_tiles(const Context& context, const Stages& stages, const Node& node,
                 const MatchedProduct& product) {
  const auto& [definition, left, right, axes] = product;
  const bool gpu = context.target.is_gpu();
  const std::int64_t depth = count_of(axes);
  // A CPU would copy each element of a sliding factor once for every tap.
  if (depth == 1 || (!gpu && (left.slides || right.slides))) return false;
  // The number of rows must not decide the order of a sum.
  if (context.target.is_batch_invariant()) return !left.axes.empty() && !right.axes.empty();

  const std::int64_t rows = count_of(left.axes);
  const std::int64_t columns = count_of(right.axes);
  if (!is_skinny(product)) return !gpu || depth >= least_deep || rows * columns > few_gpu_results;
  if (!has_contiguous_columns(node, {right.axes.back()})) return false;
  if (rows == 1) return suits_vector_tiles(context, stages, node, product);
  if (gpu) return depth >= least_deep;
  return depth > few_cpu_terms || right.along_depth || std::max(rows, columns) <= most_skinny;
}

// Inlines the elementwise stages that compute a factor for this product alone. The inliner keeps
// costly ones, which a term would compute again, but a tile computes its factors just once.
Definition with_prologue(const Context& context, Stages& stages, Node node,
                         const MatchedProduct& product) {
  for (const Factor* factor : {&product.left, &product.right}) {
    if (!factor->read.defined() || !can_pack(*factor, product.depth)) continue;
    const auto source =
        std::ranges::find(stages.nodes(), tensor::tensor_of(factor->read).definition(), &Node::key);
    if (source == stages.nodes().end() || !stages.needs_kernel(*source) || source->output ||
        source->definition.reduction || stages.count_reads(source->key) > 1 ||
        context.overwrites()) {
      continue;
    }
    // The last stage of a norm or a softmax belongs in the kernel that reduces its rows.
    const auto is_row_statistic = [&](const Expr& read) {
      return !tensor::tensor_of(read).definition()->is_input() &&
             read->args.size() < source->definition.axes.size();
    };
    if (std::ranges::any_of(reads_of(source->definition), is_row_statistic)) continue;
    Node fused = node;
    scheduling::inline_into(fused, *source);
    if (!is_product(fused.definition)) continue;
    node = std::move(fused);
    stages.place(*source);
  }
  return std::move(node.definition);
}

// Writes one variant of a matched product as a Product, and tiles it.
class ProductWriter {
 public:
  ProductWriter(const Context& context, const Node& node, MatchedProduct matched)
      : context_(context),
        node_(node),
        matched_(std::move(matched)),
        gpu_(context.target.is_gpu()),
        product_{.result = {node.key, 0},
                 .ordered = is_ordered(matched_.definition),
                 .in_place = context.is_in_place({node.key, 0})} {}

  void write() {
    if (!choose_axes(matched_.left) || !choose_axes(matched_.right)) return define_as_empty();
    product_.source_bytes = source_bytes();
    unit_ = find_unit();
    choose_dot();
    for (Factor* factor : {&matched_.left, &matched_.right}) choose_packing(*factor);
    count_registers();
    choose_sizes();
    if (product_.unit != nullptr) narrow_factors();
    redefine();
    for (const Tensor& copy : copies_) {
      spread_on_gpu(context_.schedule[copy], copy.shape(), 1, context_.target);
    }
    tile_product(context_.schedule, product_, context_.target);
  }

 private:
  bool is_right(const Factor& factor) const { return &factor == &matched_.right; }

  // Keeps the axes that become the rows or the columns. The others join the batch. False if this
  // variant is for an empty result.
  bool choose_axes(Factor& factor) const {
    AxisList& axes = factor.axes;
    if (axes.size() < 2) return true;
    if (gpu_) {
      // Dividing by a size is simple only if it is known to be positive.
      Choices::Conditions positive;
      for (const auto& axis : axes) positive.push_back(axis.extent > 0);
      const auto divides_simply = [&] {
        return size_of({axes.begin() + 1, axes.end()}).constant();
      };
      if (divides_simply() || context_.choices.choose({positive, {}}) == 0) return true;
      while (!divides_simply()) axes.erase(axes.begin());
      return !context_.choices.rules_out(positive);
    }
    // A CPU copies and stores vectors, which must not straddle a gap.
    while (axes.size() > 1 &&
           !(size_of({axes.begin() + 1, axes.end()}).constant() &&
             (factor.along_depth || ContiguousRun(factor.read, axes).spans_axes) &&
             (!is_right(factor) || has_contiguous_columns(node_, axes)))) {
      axes.erase(axes.begin());
    }
    return true;
  }

  void define_as_empty() const {
    Tuple zeros;
    for (const DType type : node_.key->types) zeros.push_back(cast(type, 0));
    const auto empty = compute("empty", node_.key->shape, [&](const Index&) { return zeros; });
    context_.schedule.redefine(product_.result, empty[0]);
  }

  int source_bytes() const {
    const auto bytes = [](const Factor& f) {
      return (f.read.defined() ? f.read : f.value)->type.bytes();
    };
    return std::min(bytes(matched_.left), bytes(matched_.right));
  }

  // The best of the target's matrix units for these factors. The number of rows plays no part in a
  // batch-invariant choice.
  const ir::MatrixUnit* find_unit() const {
    const ir::TargetInfo& target = context_.target.info();
    const bool is_wide = !is_skinny(matched_) || context_.target.is_batch_invariant();
    if (!is_sum_of_products(matched_) || product_.ordered || !is_wide ||
        count_of(matched_.depth) < least_for_unit)
      return nullptr;
    const auto found = std::ranges::find_if(target.matrix_units, [&](const ir::MatrixUnit& unit) {
      return ir::factors_for(unit, matched_.left.value, matched_.right.value, target.math)
          .has_value();
    });
    return found == target.matrix_units.end() ? nullptr : &*found;
  }

  // Rounding to bf16 gains nothing unless the rounded values are used many times, or are weights.
  void choose_dot() {
    auto& [definition, left, right, depth] = matched_;
    if (!is_sum_of_products(matched_) || product_.ordered || count_of(depth) < least_for_unit)
      return;
    const std::optional<Dot> dot = Dot::of(left.value, right.value, context_.target);
    const bool has_weights = is_held(right, depth, context_.constants);
    const bool is_reused = !context_.target.is_batch_invariant() &&
                           std::min(count_of(left.axes), count_of(right.axes)) >= least_deep;
    if (!dot || (has_weights ? !has_one_source(right) : dot->rounds && !is_reused)) return;
    dot_ = dot;
    left.value = dot->left;
    right.value = dot->right;
    for (Factor* factor : {&left, &right}) factor->symbol = Var("word", u32);
    definition.reduction->values = {dot->times(left.symbol, right.symbol)};
  }

  // Of the loop over the depth.
  Expr count_steps() const {
    const Expr depth = size_of(matched_.depth);
    return dot_ ? arith::simplify(ceil_div(depth, dot_->depth())) : depth;
  }

  // The operands are kept in the unit's types, and widened again in the term.
  void narrow_factors() {
    Factor& left = matched_.left;
    Factor& right = matched_.right;
    std::tie(left.value, right.value) =
        *ir::factors_for(*unit_, left.value, right.value, context_.target.math());
    for (Factor* factor : {&left, &right}) factor->symbol = Var("factor", factor->value->type);
    matched_.definition.reduction->values = {cast(unit_->sum, left.symbol) *
                                             cast(unit_->sum, right.symbol)};
  }

  // A constant is packed ahead of the calls. A GPU also packs, in each call, a factor that has the
  // axes of the depth in another order than the other factor, as a convolution's weights may.
  void choose_packing(Factor& factor) {
    const AxisList& depth = matched_.depth;
    if (!can_pack(factor, depth)) return;
    Constants& constants = context_.constants;
    const bool is_constant = is_held(factor, depth, constants);
    const auto is_strided = [&](const AxisList& axes) {
      return ContiguousRun(factor.read, axes).length.constant() == 1;
    };
    const int gpu_order = unit_ != nullptr ? depth_last : depth_first;
    if (is_constant && gpu_) {
      const bool suits_unit = unit_ != nullptr && ContiguousRun(factor.read, depth).spans_axes;
      if (((is_right(factor) || count_of(factor.axes) > most_skinny) && !suits_unit) ||
          reads_nibbles(factor)) {
        hold(factor, depth, gpu_order, constants);
      }
    } else if (is_constant && is_right(factor)) {
      const int width = panel_width(size_of(factor.axes), factor.symbol->type, context_.target);
      product_.in_panels = true;
      if (dot_) return hold_words(factor, depth, width, *dot_, constants);
      product_.decodes = ir::unwidened(factor.value)->op != ir::Op::read;
      factor.value = hold_parameters(factor.value, factor, depth, width, constants);
      hold(factor, depth, width, constants);
    } else if (is_constant && (!factor.along_depth || reads_nibbles(factor))) {
      hold(factor, depth, 1, constants);
    } else if (gpu_ && depth.size() > 1 && !is_skinny(matched_) && is_strided(depth) &&
               is_strided(factor.axes)) {
      pack(factor, depth, gpu_order,
           [&](const Tensor& stage) { return copies_.emplace_back(stage); });
    }
  }

  void count_registers() {
    const tensor::Reduction& reduction = *matched_.definition.reduction;
    const Expr& term = reduction.values[0];
    const bool is_tuple = reduction.values.size() > 1;
    product_.fused = !is_tuple && reduction.combiner->single_op(0) == ir::Op::add &&
                     term->op == ir::Op::mul && term->type.is_float() && term->depth == 2;
    if (!product_.fused) product_.temporaries = is_tuple ? tuple_registers : term_registers;
    if (dot_) product_.temporaries = dot_->temporaries();
    if (matched_.left.slides || matched_.right.slides) product_.temporaries = gather_registers;
    int bytes = 0;
    for (const Expr& value : reduction.values) bytes += value->type.bytes();
    product_.accumulators = few_parts(bytes, matched_.right.symbol->type.bytes());
  }

  ContiguousRun run_of(const Factor& factor) const {
    return {factor.read, factor.along_depth ? matched_.depth : factor.axes};
  }

  ContiguousRun stored_run() const {
    const std::vector<Var>& axes = matched_.definition.axes;
    return {product_.result({axes.begin(), axes.end()}), matched_.right.axes};
  }

  // The elements in the widest access that a GPU's tiles make to a tensor of this type.
  int vector_for(DType type) const {
    return unit_ != nullptr ? std::max(context_.target.vector_bytes() / type.bytes(), gpu_vector)
                            : gpu_vector;
  }
  int vector_for(const Factor& factor) const {
    return vector_for((factor.read.defined() ? factor.read : factor.value)->type);
  }

  // What run-time sizes must meet for a GPU to move whole vectors wherever the layouts allow.
  Choices::Conditions whole_vectors() const {
    Choices::Conditions all;
    const auto add = [&](const Expr& condition) {
      const auto is_same = [&](const Expr& other) { return ir::equal(other, condition); };
      if (!arith::proves(condition, {}) && std::ranges::none_of(all, is_same))
        all.push_back(condition);
    };
    for (const auto& [run, vector] : {std::pair(run_of(matched_.left), vector_for(matched_.left)),
                                      {run_of(matched_.right), vector_for(matched_.right)},
                                      {stored_run(), vector_for(product_.result.type())}}) {
      const Shape sizes{run.length, run.last_size};
      arith::Facts facts;
      for (const Expr& size : sizes) {
        if (!size.constant()) facts.assume(size % vector == 0);
      }
      if (!run.is_in_vectors(vector, facts) || run.is_in_vectors(vector, {})) continue;
      for (const Expr& size : sizes) {
        if (!size.constant()) add(size % vector == 0);
      }
    }
    // The unit that copies whole tiles takes no empty tensor, and counts in 32 bits.
    for (const Factor* factor : {&matched_.left, &matched_.right}) {
      if (unit_ == nullptr || !context_.target.info().copies_tiles || !factor->read.defined())
        continue;
      for (const Expr& size : tensor::tensor_of(factor->read).shape()) {
        if (size.constant()) continue;
        add(size > 0);
        add(size <= largest_tiled_size);
      }
    }
    return all;
  }

  // What a variant may assume of the run-time sizes. A bound of 0 is none.
  struct Sizes {
    std::int64_t rows = 0;
    bool whole_vectors = false;
    std::int64_t depth = 0;
    std::int64_t depth_factor = 1;
  };

  // The ranges of sizes that get tiles of their own, in the order in which a call tries them.
  std::vector<Sizes> size_classes(const Factor& side) const {
    std::vector<Sizes> classes;
    const auto add_few_rows = [&](std::int64_t most) {
      // There are never fewer rows, but for none, than the constant axes make.
      std::int64_t fewest = 1;
      for (const auto& axis : side.axes) fewest *= axis.extent.constant().value_or(1);
      if (!size_of(side.axes).constant() && !side.slides && fewest <= most) {
        classes.push_back({most, true});
      }
    };
    if (!is_skinny(matched_)) {
      add_few_rows(1);
      if (!product_.in_panels) add_few_rows(most_skinny);
    }
    if (gpu_) {
      add_few_rows(few_gpu_rows);
      classes.push_back({.whole_vectors = true});
    } else if (!size_of(matched_.depth).constant()) {
      classes.push_back({.depth = most_shallow_depth, .depth_factor = cpu_steps});
      classes.push_back({.depth = most_block_depth, .depth_factor = cpu_steps});
      classes.push_back({.depth = most_block_depth});
    }
    classes.emplace_back();
    return classes;
  }

  void choose_sizes() {
    const Factor& side = count_of(matched_.left.axes) == 1 ? matched_.right : matched_.left;
    const Expr rows = size_of(side.axes);
    const Expr depth = count_steps();
    const Choices::Conditions vectors = gpu_ ? whole_vectors() : Choices::Conditions();
    const std::vector<Sizes> classes = size_classes(side);
    std::vector<Choices::Conditions> options;
    for (const Sizes& sizes : classes) {
      auto& conditions = options.emplace_back();
      if (sizes.rows > 0) conditions.push_back(rows <= sizes.rows);
      if (sizes.depth > 0) conditions.push_back(depth <= sizes.depth);
      if (sizes.depth_factor > 1) conditions.push_back(depth % sizes.depth_factor == 0);
      if (sizes.whole_vectors) conditions.insert(conditions.end(), vectors.begin(), vectors.end());
    }
    const std::size_t taken = context_.choices.choose(options);
    arith::Facts facts;
    for (const Expr& condition : options[taken]) facts.assume(condition);
    for (const auto& [factor, operand] :
         {std::pair(&matched_.left, &product_.left), {&matched_.right, &product_.right}}) {
      int& vector = operand->vector = vector_for(*factor);
      while (vector > 1 && !run_of(*factor).is_in_vectors(vector, facts)) vector /= 2;
      if (ir::equal(size_of(factor->axes), rows)) operand->most = classes[taken].rows;
    }
    product_.stores_vectors = stored_run().is_in_vectors(gpu_vector, facts);
    const bool few_rows = classes[taken].rows > 0 && classes[taken].rows <= most_skinny;
    if (!few_rows || context_.target.is_batch_invariant()) product_.unit = unit_;
    product_.most_depth = classes[taken].depth;
    product_.depth_factor = classes[taken].depth_factor;
  }

  // Makes the factor a stage, [batch..., rows, depth] or [batch..., depth, columns], and returns
  // the element that the term at `k` reads.
  Expr add_stage(const Factor& factor, const Var& k, ProductOperand& operand,
                 std::vector<int>& positions) const {
    const Definition& result = matched_.definition;
    Shape shape;
    Index index;
    Expr has_results = true;
    for (int d = 0; d < std::ssize(result.axes); ++d) {
      if (uses_any(result.axes[d], factor.axes)) {
        positions.push_back(d);
      } else if (ir::uses(factor.value, result.axes[d])) {
        shape.push_back(result.shape[d]);
        index.push_back(result.axes[d]);
      } else if (!result.shape[d].constant()) {
        has_results = arith::both(has_results, result.shape[d] > 0);
      }
    }
    const std::size_t batch = shape.size();
    const std::size_t outer = batch + (is_right(factor) ? 1 : 0);
    const std::size_t depth = batch + (is_right(factor) ? 0 : 1);
    shape.resize(batch + 2, count_steps());
    index.resize(batch + 2, k);
    shape[outer] = size_of(factor.axes);
    index[outer] = flattened(factor.axes);
    // A bad index is no error if no result needs it.
    const Expr value = ir::rewrite(factor.value, [&](const Expr& e) {
      const bool reports = scheduling::is_out_of_range(e) && !ir::is_true(has_results);
      return reports ? select(has_results, e, cast(e->type, 0)) : e;
    });
    operand.stage = compute(is_right(factor) ? "right" : "left", shape, [&](const Index& i) {
      ir::ExprMap<Expr> values;
      for (std::size_t d = 0; d < batch; ++d) values[index[d]] = i[d];
      unflatten(factor.axes, i[outer], values);
      const auto element = [&](const Expr& step) {
        unflatten(matched_.depth, step, values);
        return ir::substitute(value, values);
      };
      if (!dot_) return element(i[depth]);
      return value->type == u32 ? element(i[depth] * dot_->depth())
                                : dot_->word(i[depth], size_of(matched_.depth), element);
    });
    operand.along_depth = factor.along_depth;
    operand.is_plain =
        value->op == ir::Op::read &&
        (!dot_ || arith::proves(size_of(matched_.depth) % dot_->depth() == 0, {})) &&
        (matched_.depth.size() == 1 || ContiguousRun(value, matched_.depth).spans_axes);
    const bool is_padded =
        value->op == ir::Op::select &&
        (value->args[2]->op == ir::Op::constant || scheduling::is_out_of_range(value->args[2]));
    operand.is_copy = (is_padded ? value->args[1] : value)->op == ir::Op::read;
    operand.is_costly = ir::contains(value, ir::is_costly);
    return operand.stage(index);
  }

  void redefine() {
    const Var k("k");
    ir::ExprMap<Expr> values;
    unflatten(matched_.depth, k, values);
    values[matched_.left.symbol] = add_stage(matched_.left, k, product_.left, product_.row_axes);
    values[matched_.right.symbol] =
        add_stage(matched_.right, k, product_.right, product_.column_axes);
    Definition result = matched_.definition;
    for (Expr& value : result.reduction->values) value = ir::substitute(value, values);
    result.reduction->axes = {{k, 0, count_steps()}};
    context_.schedule.redefine(product_.result, stage_of(std::move(result)));
  }

  const Context& context_;
  const Node& node_;
  MatchedProduct matched_;
  const bool gpu_;
  Product product_;
  const ir::MatrixUnit* unit_ = nullptr;  // For every variant but those with very few rows.
  std::optional<Dot> dot_;
  std::vector<Tensor> copies_;  // Factors that each call packs.
};

}  // namespace

bool needs_product_tiles(const Context& context, const Stages& stages, const Node& node) {
  const std::optional<MatchedProduct> product = match_product(node.definition);
  return product && suits_tiles(context, stages, node, *product);
}

bool try_tile_product(const Context& context, Stages& stages, const Node& node) {
  if (!needs_product_tiles(context, stages, node)) return false;
  const Definition whole = with_prologue(context, stages, node, *match_product(node.definition));
  const MatchedProduct product = *match_product(whole);
  if (!try_tile_blocks(context, {node.key, 0}, product))
    ProductWriter(context, node, product).write();
  return true;
}

}  // namespace warpfold::ops
