// A recurrence whose step mixes a whole row of the state, most often by a matrix of weights.
#include <algorithm>
#include <numeric>

#include "schedules/automatic/recurrences/recurrences.h"
#include "schedules/tiling/counts.h"
#include "tensor/index.h"
#include "tensor/reads.h"
#include "tensor/shapes.h"

namespace warpfold::ops {
namespace {

constexpr int most_threads = 256;
constexpr int vectors_per_panel = 2;
// More panels than this at a time would be more streams than a core prefetches well.
constexpr int most_panels = 4;
constexpr int prefetched_rows = 8;  // Of a panel.
constexpr int unrolled_depth = 4;

Expr with_read(const Expr& e, const Expr& read, const Expr& replacement) {
  return ir::rewrite(e,
                     [&](const Expr& part) { return ir::equal(part, read) ? replacement : part; });
}

// Whether the read meets a whole matrix of the stage's column by its reduction's axis.
std::optional<StepProduct> as_product(const Recurrence& recurrence, const Tensor& stage,
                                      const Expr& read) {
  const tensor::Definition& definition = *stage.definition();
  const tensor::ReduceAxis& depth = definition.reduction->axes[0];
  const Tensor weights = tensor::tensor_of(read);
  StepProduct product{stage, read};
  for (int d = 0; d < weights.rank(); ++d) {
    const Expr& index = read->args[d];
    const auto own = std::ranges::find(definition.axes, index.node(), &Var::node);
    const bool is_own = own != definition.axes.end();
    const Expr& size = is_own ? definition.shape[own - definition.axes.begin()] : depth.extent;
    if ((!is_own && !ir::equal(index, depth.var)) || !size.constant() ||
        !tensor::same_size(size, weights.shape()[d]) ||
        std::ranges::count(read->args, index.node(), &Expr::node) > 1) {
      return std::nullopt;
    }
    if (!is_own) continue;
    if (recurrence.axis_of(stage, index) >= 0) {
      product.selectors.push_back(*own);
    } else if (std::exchange(product.column, *own).defined()) {
      return std::nullopt;
    }
  }
  if (!product.column.defined() || !ir::uses(read, depth.var)) return std::nullopt;
  const Expr rest = with_read(definition.reduction->values[0], read, cast(read->type, 0));
  return ir::uses(rest, product.column) ? std::nullopt : std::optional(product);
}

int position_of(const Tensor& stage, const Var& axis) {
  const std::vector<Var>& axes = stage.definition()->axes;
  return static_cast<int>(std::ranges::find(axes, axis.node(), &Var::node) - axes.begin());
}

Expr size_along(const Tensor& stage, const Var& axis) {
  return stage.shape()[position_of(stage, axis)];
}

Stage innermost(Stage stage, const std::vector<Var>& loops) {
  std::vector<Var> order = stage.loops();
  std::erase_if(order, [&](const Var& loop) { return ir::is_among(loop, loops); });
  order.insert(order.end(), loops.begin(), loops.end());
  return stage.reorder(order);
}

class RowTiler {
 public:
  RowTiler(const Context& context, const Recurrence& recurrence,
           const std::vector<StepProduct>& products)
      : context_(context),
        s_(context.schedule),
        target_(context.target),
        recurrence_(recurrence),
        products_(products),
        root_(s_[recurrence.fold]),
        lanes_(std::max(target_.vector_bytes() / recurrence.fold.type().bytes(), 1)),
        panel_(target_.is_gpu() ? target_.warp_size() : vectors_per_panel * lanes_) {}

  void on_gpu() {
    recurrence_.spread_tasks(root_, -1, 1, target_);
    std::vector<Var> columns;
    for (int axis = 0; axis < recurrence_.fold.rank(); ++axis) {
      if (!recurrence_.independent.contains(axis)) columns.push_back(root_.axis(axis));
    }
    if (columns.empty()) return;
    std::int64_t widest = 1;
    for (const StepProduct& product : products_) {
      widest = std::max(widest, *size_along(product.stage, product.column).constant());
    }
    const std::int64_t most = std::min(most_threads, target_.max_threads());
    const std::int64_t threads = even_part(products_.empty() ? most : widest, most, panel_);
    root_.bind(root_.split(root_.fuse(columns), threads)[1], thread_x);
    for (const StepProduct& product : products_) {
      if (!is_constant(product)) continue;
      const Tensor weights = in_panels(product, [](const Expr& panel) { return panel; });
      redefine(product, reading(product, weights));
      s_[weights].compute_inline();
    }
    for (const Tensor& tensor : recurrence_.stages) {
      Stage stage = s_[tensor].store_in(shared);
      std::vector<Var> axes;
      for (const Var& axis : tensor.definition()->axes) {
        if (!tensor.definition()->scans_along(axis)) axes.push_back(axis);
      }
      const bool is_plain =
          !tensor.definition()->reduction || tensor::reduces_a_box(*tensor.definition());
      if (is_plain && !axes.empty()) stage.bind(stage.fuse(axes), all_threads);
    }
  }

  void on_cpu() {
    const int axis = row_axis();
    const int sums = target_.vector_registers() / 2 / vectors_per_panel;  // In panels.
    const int rows = axis < 0 ? 1 : choose_rows(recurrence_.shape()[axis], sums);
    recurrence_.spread_tasks(root_, axis, rows, target_);
    for (const Tensor& stage : recurrence_.stages) {
      const auto product = std::ranges::find(products_, stage, &StepProduct::stage);
      if (product != products_.end()) {
        tile_product(*product, axis < 0 ? Var() : recurrence_.along(stage, axis), sums / rows);
      } else if (stage.rank() > 0 && !stage.definition()->reduction &&
                 recurrence_.axis_of(stage, stage.definition()->axes.back()) < 0) {
        tile_map(stage);
      }
    }
  }

 private:
  // It asks for the next step's inputs, which the products then leave time to arrive.
  void tile_map(const Tensor& tensor) {
    Stage stage = s_[tensor];
    stage.vectorize(stage.split(stage.axis(-1), vectors_per_panel * lanes_)[1]);
    for (const Expr& read : tensor::reads_of(*tensor.definition())) {
      if (tensor::tensor_of(read).definition()->is_input() && !tensor::is_gather(read) &&
          ir::uses(read, recurrence_.step)) {
        stage.prefetch(ir::substitute(read, {{recurrence_.step, recurrence_.step + 1}}));
      }
    }
  }

  // The last independent axis along which all rows have the same weights, or -1.
  int row_axis() const {
    int last = -1;
    for (const auto& entry : recurrence_.independent) {
      const auto selects = [&](const StepProduct& product) {
        return ir::is_among(recurrence_.along(product.stage, entry.first), product.selectors);
      };
      if (!products_.empty() && std::ranges::none_of(products_, selects)) last = entry.first;
    }
    return last;
  }

  // More rows share each load of the weights, but leave fewer tasks for the threads. Two rows are
  // too few to hide the wait for weights that do not stay in the cache.
  int choose_rows(const Expr& size, int most) const {
    std::int64_t bytes = 0;
    for (const StepProduct& product : products_) {
      bytes += *size_along(product.stage, product.column).constant() *
               *product.stage.definition()->reduction->axes[0].extent.constant() *
               product.weight->type.bytes();
    }
    const int fewest_in_tasks = std::max(most / 2, bytes > target_.cache_bytes() ? 4 : 1);
    std::vector<Choices::Conditions> options;
    int rows = 1;
    for (; rows < most; rows *= 2)
      options.push_back({size <= (rows < fewest_in_tasks ? rows : 3 * rows)});
    options.emplace_back();
    return 1 << context_.choices.choose(options);
  }

  bool is_constant(const StepProduct& product) const {
    const Tensor weights = tensor::tensor_of(product.weight);
    const auto is_packed = [&](const Packing& packing) { return packing.constant == weights; };
    std::size_t reads = 0;
    for (const scheduling::Node& node : s_.graph().stages) {
      reads += tensor::reads_of(*node.key, weights.definition()).size();
    }
    return reads == 1 && (context_.constants.has(weights) ||
                          std::ranges::any_of(context_.constants.packings(), is_packed));
  }

  // The weights as [selectors..., depth, column], read from a copy in which each panel of columns
  // is contiguous. That is made ahead of all calls if it can be. The panels come in the given
  // order.
  Tensor in_panels(const StepProduct& product, const std::function<Expr(const Expr&)>& order) {
    const tensor::Definition& definition = *product.stage.definition();
    const tensor::ReduceAxis& depth = definition.reduction->axes[0];
    const Expr columns = size_along(product.stage, product.column);
    const Index selectors(product.selectors.begin(), product.selectors.end());
    const std::size_t count = selectors.size();
    Shape shape;
    for (const Var& selector : product.selectors)
      shape.push_back(size_along(product.stage, selector));

    const Shape panels{ceil_div(columns, panel_), depth.extent, panel_};
    Tensor packed = compute("panels", joined(shape, panels), [&](const Index& i) {
      const Expr column = i[count] * panel_ + i[count + 2];
      ir::ExprMap<Expr> at{{product.column, column}, {depth.var, i[count + 1]}};
      for (std::size_t d = 0; d < count; ++d) at[selectors[d]] = i[d];
      return select(column < columns, ir::substitute(product.weight, at), 0);
    });
    if (is_constant(product))
      packed = context_.constants.hold(tensor::tensor_of(product.weight), packed);
    return compute(
        "weights", joined(shape, {depth.extent, panels[0] * panel_}), [&](const Index& i) {
          return packed(joined(part(i, 0, count),
                               {order(i[count + 1] / panel_), i[count], i[count + 1] % panel_}));
        });
  }

  static tensor::Definition reading(const StepProduct& product, const Tensor& weights) {
    tensor::Definition formula = *product.stage.definition();
    Index index(product.selectors.begin(), product.selectors.end());
    index.insert(index.end(), {formula.reduction->axes[0].var, product.column});
    Expr& term = formula.reduction->values[0];
    term = with_read(term, product.weight, weights(index));
    return formula;
  }

  void redefine(const StepProduct& product, tensor::Definition formula) {
    s_.redefine(product.stage, tensor::stage_of(std::move(formula)));
    s_[product.stage].compute_at(root_, recurrence_.step);
  }

  // Every other step takes the panels last first, and so starts with those that the cache still
  // has. A new stage holds the sums in that order, and the product keeps only its epilogue.
  void tile_product(const StepProduct& product, const Var& row, int room) {
    const std::int64_t all =
        divide_up(*size_along(product.stage, product.column).constant(), panel_);
    const auto order = [&](const Expr& panel) {
      return select(recurrence_.step % 2 == 0, panel, all - 1 - panel);
    };
    const Tensor weights = in_panels(product, order);
    tensor::Definition epilogue = *product.stage.definition();
    const int column = position_of(product.stage, product.column);
    const Var total = epilogue.reduction->results[0];
    tensor::Definition terms = reading(product, weights);
    terms.name += "_sums";
    terms.shape[column] = all * panel_;
    terms.body = {total};
    terms.types = {total.type()};
    const Tensor sums = tensor::stage_of(std::move(terms));
    const Expr sum =
        sums(replaced({epilogue.axes.begin(), epilogue.axes.end()}, column,
                      order(product.column / panel_) * panel_ + product.column % panel_));
    epilogue.reduction.reset();
    epilogue.body = ir::substitute_all(epilogue.body, {{total, sum}});
    redefine(product, std::move(epilogue));

    Stage last = s_[product.stage].pad_storage(column, 0);
    const Var lanes = last.split(product.column, panel_)[1];
    innermost(last, {lanes}).vectorize(lanes);

    int panels = std::clamp(room, 1, most_panels);
    while (all % panels != 0) --panels;
    Stage stage = s_[sums].compute_at(root_, recurrence_.step).pad_storage(column, lanes_);
    const Expr& extent = sums.definition()->reduction->axes[0].extent;
    const auto [depths, depth] =
        stage.split(stage.reduce_axis(), std::gcd(*extent.constant(), unrolled_depth));
    const auto [tiles, vector, lane] =
        stage.split(product.column, panels * vectors_per_panel, lanes_);
    if (row.defined()) {
      innermost(stage, {tiles, depths, depth, row, vector, lane}).unroll(row);
    } else {
      innermost(stage, {tiles, depths, depth, vector, lane});
    }
    stage.unroll(depth).unroll(vector).vectorize(lane);

    Stage load = s_[weights].compute_at(stage, depth);
    const auto parts = load.split(load.axis(-1), lanes_);
    load.unroll(parts[0]).vectorize(parts[1]);
    const Tensor packed = tensor::tensor_of(weights.definition()->body[0]);
    if (packed.definition()->is_input()) {
      const Var k = load.axis(-2);
      load.prefetch(ir::substitute(weights.definition()->body[0], {{k, k + prefetched_rows}}));
    } else {
      s_[packed].compute_at(root_, root_.reduce_axis(0));
    }
  }

  const Context& context_;
  Schedule& s_;
  const Target& target_;
  const Recurrence& recurrence_;
  const std::vector<StepProduct>& products_;
  Stage root_;
  int lanes_;
  int panel_;  // In columns.
};

}  // namespace

std::vector<StepProduct> find_products(const Recurrence& recurrence) {
  std::vector<StepProduct> products;
  for (const Tensor& stage : recurrence.stages) {
    const tensor::Definition& definition = *stage.definition();
    if (!tensor::reduces_a_box(definition) || definition.reduction->axes.size() != 1 ||
        definition.reduction->values.size() != 1 || !definition.reduction->initial.empty() ||
        !ir::is_true(definition.reduction->where) ||
        !ir::is_constant(definition.reduction->axes[0].begin, 0) || tensor::is_empty(definition)) {
      continue;
    }
    for (const Expr& read : tensor::reads_of({.body = definition.reduction->values})) {
      if (!recurrence.is_outside(tensor::tensor_of(read))) continue;
      if (const auto product = as_product(recurrence, stage, read)) {
        products.push_back(*product);
        break;
      }
    }
  }
  return products;
}

void tile_by_rows(const Context& context, const Recurrence& recurrence,
                  const std::vector<StepProduct>& products) {
  RowTiler tiler(context, recurrence, products);
  context.target.is_gpu() ? tiler.on_gpu() : tiler.on_cpu();
}

}  // namespace warpfold::ops
