// A recurrence whose step mixes a whole row of the state, most often by a matrix of weights.
#include <algorithm>

#include "schedules/automatic/recurrences/recurrences.h"
#include "schedules/tiling/counts.h"
#include "schedules/tiling/loops.h"
#include "tensor/index.h"
#include "tensor/reads.h"
#include "tensor/shapes.h"

namespace warpfold::ops {
namespace {

constexpr int most_threads = 256;
constexpr int vectors_per_panel = 2;
// More panels than this at a time would be more streams than a core prefetches well.
constexpr int most_panels = 4;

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
  return product;
}

Expr size_along(const Tensor& stage, const Var& axis) {
  const std::vector<Var>& axes = stage.definition()->axes;
  return stage.shape()[std::ranges::find(axes, axis.node(), &Var::node) - axes.begin()];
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
      if (is_constant(product)) s_[read_in_panels(product)].compute_inline();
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
        vectorize_on_cpu(s_[stage], s_[stage].axis(-1), stage.shape().back(), stage.type(),
                         target_);
      }
    }
  }

 private:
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

  // More rows share each load of the weights, but leave fewer tasks for the threads.
  int choose_rows(const Expr& size, int most) const {
    std::vector<Choices::Conditions> options;
    int rows = 1;
    for (; rows < most; rows *= 2) options.push_back({size <= (2 * rows < most ? rows : 3 * rows)});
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

  // Has the product read a copy of its weights in which each panel of columns is contiguous. That
  // is made ahead of all calls if it can be, and otherwise before the steps. Returns the stage that
  // gives the weights from it, as [selectors..., depth, column].
  Tensor read_in_panels(const StepProduct& product) {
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
    const bool is_held = is_constant(product);
    if (is_held) packed = context_.constants.hold(tensor::tensor_of(product.weight), packed);
    const Tensor weights =
        compute("weights", joined(shape, {depth.extent, columns}), [&](const Index& i) {
          return packed(
              joined(part(i, 0, count), {i[count + 1] / panel_, i[count], i[count + 1] % panel_}));
        });

    tensor::Definition formula = definition;
    tensor::replace_reads(formula, nullptr, [&](const Expr& read) {
      return ir::equal(read, product.weight)
                 ? weights(joined(selectors, {depth.var, product.column}))
                 : read;
    });
    s_.redefine(product.stage, tensor::stage_of(std::move(formula)));
    s_[product.stage].compute_at(root_, recurrence_.step);
    if (!is_held) s_[packed].compute_at(root_, root_.reduce_axis(0));
    return weights;
  }

  void tile_product(const StepProduct& product, const Var& row, int room) {
    const Tensor weights = read_in_panels(product);
    const std::int64_t all =
        divide_up(*size_along(product.stage, product.column).constant(), panel_);
    int panels = std::clamp(room, 1, most_panels);
    while (all % panels != 0) --panels;

    Stage stage = s_[product.stage];
    const Var depth = stage.reduce_axis();
    const auto [tiles, vector, lane] =
        stage.split(product.column, panels * vectors_per_panel, lanes_);
    std::vector<Var> inner{tiles, depth, vector, lane};
    if (row.defined()) inner.insert(inner.begin() + 2, row);
    std::vector<Var> order = stage.loops();
    std::erase_if(order, [&](const Var& loop) { return ir::is_among(loop, inner); });
    order.insert(order.end(), inner.begin(), inner.end());
    stage.reorder(order).unroll(vector).vectorize(lane);
    if (row.defined()) stage.unroll(row);

    Stage load = s_[weights].compute_at(stage, depth);
    const auto parts = load.split(load.axis(-1), lanes_);
    load.unroll(parts[0]).vectorize(parts[1]);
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
