#include "tensor/sweeps/sweeps.h"

#include <algorithm>
#include <map>

#include "arith/simplify.h"
#include "tensor/reads.h"
#include "tensor/shapes.h"
#include "tensor/sweeps/terms.h"

namespace warpfold::tensor {
namespace {

using ir::Op;
using Key = std::shared_ptr<const Definition>;

// A product this many times the size of its factors costs more to store than to compute again.
constexpr std::int64_t large_ratio = 8;

bool is_plain_reduction(const Definition& stage) {
  return stage.is_reduce() && stage.reduction->values.size() == 1 &&
         ir::is_true(stage.reduction->where) && stage.reduction->initial.empty() &&
         !stage.reduction->axes.empty();
}

bool is_product(const Definition& stage) {
  if (!is_plain_reduction(stage) || stage.axes.empty() || is_empty(stage)) return false;
  const Reduction& sum = *stage.reduction;
  const Expr& term = sum.values[0];
  return sum.combiner->single_op(0) == Op::add && term->op == Op::mul &&
         (term->type == f32 || term->type == f64) && sum.axes.size() == 1 &&
         ir::is_constant(sum.axes[0].begin, 0) && sum.axes[0].extent.constant();
}

// Whether each factor has a long axis of its own. Sizes that are not known count as long.
bool is_large(const Definition& product) {
  const Expr& term = product.reduction->values[0];
  const std::int64_t depth = *product.reduction->axes[0].extent.constant();
  const auto is_long = [&](int side) {
    for (std::size_t d = 0; d < product.axes.size(); ++d) {
      if (!ir::uses(term->args[1 - side], product.axes[d]) &&
          product.shape[d].constant().value_or(2 * large_ratio * depth) >= 2 * large_ratio * depth)
        return true;
    }
    return false;
  };
  return is_long(0) && is_long(1);
}

class Finder {
 public:
  Finder(const std::vector<Key>& stages, const std::vector<Key>& outputs,
         const std::function<Fit(const Sweep&)>& fit)
      : stages_(stages), outputs_(outputs.begin(), outputs.end()), fit_(fit) {}

  SweepPlan run() {
    // The products that each stage's elements are a formula of.
    std::map<Key, StageSet> sources;
    StageSet scores;
    for (const Key& stage : stages_) {
      if (stage->has_inner_stages()) return {};
      StageSet read;
      for (const Expr& e : reads_of(*stage)) {
        const StageSet& more = sources[tensor_of(e).definition()];
        read.insert(more.begin(), more.end());
      }
      const auto op =
          is_plain_reduction(*stage) ? stage->reduction->combiner->single_op(0) : Op::add;
      if (op == Op::max || op == Op::max_number) scores.insert(read.begin(), read.end());
      if (outputs_.contains(stage)) continue;
      if (is_product(*stage)) sources[stage] = {stage};
      if (!stage->reduction && read.size() <= most_products) sources[stage] = read;
    }
    for (const Key& stage : stages_) {
      const auto is_like = [&](const Key& score) {
        return arith::same_shape(score->shape, stage->shape);
      };
      if (!outputs_.contains(stage) && is_product(*stage) &&
          (is_large(*stage) || std::ranges::any_of(scores, is_like))) {
        products_.insert(stage);
      }
    }
    while (!products_.empty()) {
      if (std::optional<SweepPlan> found = attempt()) return std::move(*found);
    }
    return {};
  }

 private:
  static constexpr std::size_t most_products = 4;
  static constexpr int longest_formula = 64;  // In stages.

  struct Formula {
    StageSet products;
    int stages = 0;
  };

  // Gives up some of the products if it fails.
  std::optional<SweepPlan> attempt() {
    formulas_.clear();
    std::vector<ProductReader> readers;
    SweepPlan found;
    StageSet stored;
    for (const Key& stage : stages_) {
      const Formula formula = formula_of(*stage);
      const auto store = [&] { stored.insert(formula.products.begin(), formula.products.end()); };
      Key rest = stage;
      if (std::ranges::any_of(product_reads(*stage), is_gather)) {
        const std::optional<Tensor> gatherer = with_gathers_recomputed(*stage);
        if (gatherer)
          rest = found.gatherers.emplace_back(Tensor(stage, 0), *gatherer).second.definition();
      }
      const std::vector<Expr> reads = product_reads(*rest);
      const auto in_body = [&](const Key& key) {
        return product_reads({.body = key->body}).size();
      };
      if (products_.contains(stage)) {
        // Of two products in a chain, the second is the reader.
        formula.products.empty() ? void(formulas_[stage] = {{stage}, 1})
                                 : void(stored.insert(stage));
      } else if (reads.empty()) {
        continue;
      } else if (!stage->reduction && rest == stage && !outputs_.contains(stage) &&
                 formula.stages < longest_formula && std::ranges::none_of(reads, is_gather)) {
        formulas_[stage] = formula;
      } else if (is_plain_reduction(*stage) && in_body(rest) == 0 &&
                 std::ranges::none_of(product_reads({.body = stage->reduction->values}),
                                      is_gather)) {
        readers.push_back({stage, expanded(stage->reduction->values[0])});
        if (needs_same_bits(readers.back().term)) store();
      } else {
        store();
      }
    }
    std::vector<ProductReader> leaders;
    for (const ProductReader& reader : readers) {
      bool joined = false;
      for (std::size_t i = 0; i < leaders.size() && !joined; ++i) {
        Sweep larger = found.sweeps[i];
        joined = larger.peak && join_sweep(larger, leaders[i], reader, products_) &&
                 fit_(larger) != Fit::not_at_all;
        if (joined) found.sweeps[i] = std::move(larger);
      }
      if (joined) continue;
      if (std::optional<Sweep> sweep = start_sweep(reader, products_)) {
        found.sweeps.push_back(std::move(*sweep));
        leaders.push_back(reader);
      } else {
        stored.merge(formula_of(*reader.stage).products);
      }
    }
    if (stored.empty()) slice_wide_sums(found);
    for (const Sweep& sweep : found.sweeps) {
      const Formula formula = formula_of(*sweep.members[0].stage);
      // A maximum alone, as in pooling, is served well enough unless the product is large.
      const bool pays =
          !sweep.sums.empty() ||
          std::ranges::all_of(formula.products, [](const Key& p) { return is_large(*p); });
      if (pays && fit_(sweep) != Fit::not_at_all) continue;
      for (const Sweep::Member& member : sweep.members)
        stored.merge(formula_of(*member.stage).products);
    }
    for (const Key& product : stored) products_.erase(product);
    return stored.empty() ? std::optional(std::move(found)) : std::nullopt;
  }

  // Sums share their slices where they can, so that the product is computed only once for all.
  void slice_wide_sums(SweepPlan& found) const {
    std::vector<std::vector<Key>> groups;
    for (const Sweep& sweep : found.sweeps) {
      if (sweep.peak || sweep.wide_sum() == nullptr || fit_(sweep) == Fit::well) continue;
      const Key& sum = sweep.members[0].stage;
      const std::vector<Key> sources = dependencies({{sum, 0}});
      const auto group = std::ranges::find_if(groups, [&](const std::vector<Key>& others) {
        const StageSet products = formula_of(*others[0]).products;
        return std::ranges::any_of(formula_of(*sum).products,
                                   [&](const Key& p) { return products.contains(p); }) &&
               std::ranges::find_first_of(sources, others) == sources.end();
      });
      (group != groups.end() ? *group : groups.emplace_back()).push_back(sum);
    }
    StageSet large;
    for (const auto& [stage, formula] : formulas_) large.insert(stage);
    for (const std::vector<Key>& group : groups) {
      std::optional<Slices> slices = in_slices(group, large);
      if (!slices) continue;
      found.slices.push_back(std::move(*slices));
      std::erase_if(found.sweeps, [&](const Sweep& sweep) {
        return std::ranges::count(group, sweep.members[0].stage) > 0;
      });
    }
  }

  // Each sweep may round a product differently, so none may compare it with a result of another,
  // as the gradient of a maximum does.
  bool needs_same_bits(const Expr& term) const {
    const auto is_product = [&](const Expr& e) {
      return e->op == Op::read && products_.contains(tensor_of(e).definition());
    };
    const auto is_result = [&](const Expr& e) {
      return e->op == Op::read && !is_product(e) && !tensor_of(e).definition()->is_input();
    };
    return ir::contains(term, [&](const Expr& e) {
      return ir::is_comparison(e->op) && !ir::equal(e->args[0], e->args[1]) &&
             ir::contains(e, is_product) && ir::contains(e, is_result);
    });
  }

  // Its reads of products, and of elementwise formulas of them.
  std::vector<Expr> product_reads(const Definition& stage) const {
    std::vector<Expr> reads = reads_of(stage);
    std::erase_if(reads,
                  [&](const Expr& e) { return !formulas_.contains(tensor_of(e).definition()); });
    return reads;
  }

  Formula formula_of(const Definition& stage) const {
    Formula all{.stages = 1};
    for (const Expr& read : product_reads(stage)) {
      const Formula& part = formulas_.at(tensor_of(read).definition());
      all.products.insert(part.products.begin(), part.products.end());
      all.stages += part.stages;
    }
    return all;
  }

  // With those formulas written out, down to reads that stand for the sums of products.
  Expr expanded(const Expr& e) const {
    return ir::rewrite(e, [&](const Expr& node) {
      if (node->op != Op::read || !formulas_.contains(tensor_of(node).definition())) return node;
      const Definition& stage = *tensor_of(node).definition();
      ir::ExprMap<Expr> values = ir::zipped(stage.axes, node->args);
      const Expr& body = stage.body[tensor_of(node).component()];
      if (!stage.reduction) return expanded(ir::substitute(body, values));
      ir::Node sum = *node.node();
      sum.type = stage.reduction->results[0]->type;
      sum.integer = 0;
      values[stage.reduction->results[0]] = ir::make(std::move(sum));
      return ir::substitute(body, values);
    });
  }

  // Each gathered element of a product becomes a sum of its own, in a stage that has the axes that
  // the gather uses.
  std::optional<Tensor> with_gathers_recomputed(Definition stage) const {
    if (stage.reduction && !reduces_a_box(stage)) return std::nullopt;
    std::vector<ReduceAxis> axes =
        stage.reduction ? stage.reduction->axes : std::vector<ReduceAxis>();
    for (std::size_t d = 0; d < stage.axes.size(); ++d)
      axes.push_back({stage.axes[d], 0, stage.shape[d]});
    bool is_few = true;
    const auto recompute = [&](const Expr& read, const Expr& guard) {
      if (read->op != Op::read || !is_gather(read) ||
          !formulas_.contains(tensor_of(read).definition()))
        return read;
      Definition picked{.name = "picked"};
      Index place;
      for (const ReduceAxis& axis : axes) {
        if (!ir::uses(read, axis.var) && !ir::uses(guard, axis.var)) continue;
        picked.shape.push_back(axis.extent);
        picked.axes.emplace_back("i");
        place.push_back(axis.var);
        is_few = is_few && ir::is_constant(axis.begin, 0);
      }
      is_few = is_few && place.size() < read->args.size();
      ir::ExprMap<Expr> own;
      for (std::size_t d = 0; d < place.size(); ++d) own[place[d]] = picked.axes[d];
      const Expr wanted = ir::substitute(guard, own);
      const auto add_stage = [&](const Expr& sum) {
        if (sum->op != Op::read || !products_.contains(tensor_of(sum).definition())) return sum;
        const Definition& product = *tensor_of(sum).definition();
        Definition one = picked;
        one.reduction = product.reduction;
        Expr& term = one.reduction->values[0];
        term = ir::substitute(ir::substitute(term, ir::zipped(product.axes, sum->args)), own);
        one.body = {select(wanted, one.reduction->results[0], 0)};
        one.types = {sum->type};
        return stage_of(std::move(one))(place);
      };
      return ir::rewrite(expanded(read), add_stage);
    };
    update_exprs(stage, [&](const Expr& e) { return rewrite_guarded(e, true, recompute); });
    return is_few ? std::optional(stage_of(std::move(stage))) : std::nullopt;
  }

  const std::vector<Key>& stages_;
  const StageSet outputs_;
  const std::function<Fit(const Sweep&)>& fit_;
  StageSet products_;
  std::map<Key, Formula> formulas_;  // The products, and the elementwise stages that follow them.
};

}  // namespace

SweepPlan find_sweeps(const std::vector<Key>& stages, const std::vector<Key>& outputs,
                      const std::function<Fit(const Sweep&)>& fit) {
  return Finder(stages, outputs, fit).run();
}

}  // namespace warpfold::tensor
