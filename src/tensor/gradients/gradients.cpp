// Reverse-mode differentiation. The stages are visited last first. Each takes its gradient through
// its body (chain_rule.h) and its reduction (reductions.cpp, scans.cpp) to its reads, and each read
// is inverted (inversion.h) to add to the gradient of the tensor that it reads (adjoints.h).
#include "warpfold/gradients.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <ranges>

#include "arith/simplify.h"
#include "tensor/gradients/adjoints.h"
#include "tensor/gradients/cancellation.h"
#include "tensor/gradients/merge_sums.h"
#include "tensor/reads.h"
#include "tensor/shapes.h"
#include "warpfold/error.h"

namespace warpfold {
namespace tensor::autodiff {
namespace {

using ir::Op;
using Key = std::shared_ptr<const Definition>;
using Saved = std::vector<std::pair<Tensor, Tensor>>;

void check_arguments(const std::vector<Tensor>& outputs, const std::vector<Tensor>& inputs,
                     const std::vector<Tensor>& cotangents) {
  if (outputs.size() != cotangents.size()) {
    throw InputError(fmt::format("gradients takes a cotangent for each output, but has {} for {}",
                                 cotangents.size(), outputs.size()));
  }
  for (const auto& [role, tensors] :
       {std::pair("output", &outputs), {"input", &inputs}, {"cotangent", &cotangents}}) {
    for (const Tensor& tensor : *tensors) {
      if (tensor.type().is_float()) continue;
      throw InputError(fmt::format("gradients takes real floats, but the {} {} is {}", role,
                                   tensor.name(), tensor.type().name()));
    }
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (arith::same_shape(outputs[i].shape(), cotangents[i].shape())) continue;
    throw InputError(fmt::format("the output {} has the shape {}, but its cotangent {} has {}",
                                 outputs[i].name(), text_of(outputs[i].shape()),
                                 cotangents[i].name(), text_of(cotangents[i].shape())));
  }
}

void check_saved(const Saved& saved, const std::vector<Tensor>& outputs) {
  const std::vector<Key> stages = dependencies(outputs);
  for (const auto& [stage, values] : saved) {
    if (std::ranges::count(stages, stage.definition()) == 0)
      throw InputError(fmt::format("{} is saved, but no output depends on it", stage.name()));
    if (stage.type() == values.type() && arith::same_shape(stage.shape(), values.shape())) continue;
    throw InputError(fmt::format("{} is {} {}, but its saved tensor {} is {} {}", stage.name(),
                                 stage.type().name(), text_of(stage.shape()), values.name(),
                                 values.type().name(), text_of(values.shape())));
  }
}

// The inputs, and the stages through which they can affect the outputs.
std::set<const Definition*> wanted_stages(const std::vector<Key>& stages,
                                          const std::vector<Tensor>& outputs,
                                          const std::vector<Tensor>& inputs) {
  std::set<const Definition*> wanted;
  for (const Tensor& input : inputs) wanted.insert(input.definition().get());
  const auto is_wanted = [&](const Expr& read) {
    return wanted.contains(tensor_of(read).definition().get());
  };
  for (const Key& stage : stages) {
    if (std::ranges::any_of(reads_of(*stage), is_wanted)) wanted.insert(stage.get());
  }
  for (const Definition* stage : cancelled_stages(stages, outputs)) wanted.erase(stage);
  return wanted;
}

// A select round a reduction protects its reads. This moves that protection into the reduction,
// which can then be computed, or differentiated, apart from the body.
Definition with_guarded_reduction(Definition stage) {
  Reduction& reduction = *stage.reduction;
  const auto is_result = [&](const Expr& e) { return ir::is_among(e, reduction.results); };
  Expr needed = false;
  for (const Expr& value : stage.body) {
    rewrite_guarded(value, true, [&](const Expr& e, const Expr& guard) {
      if (!is_result(e)) return e;
      std::vector<Expr> tests = arith::conjuncts(guard);
      std::erase_if(tests, [&](const Expr& test) {
        return ir::contains(test,
                            [&](const Expr& p) { return is_result(p) || stage.scans_along(p); });
      });
      needed = needed || all_hold(tests);
      return e;
    });
  }
  needed = arith::simplify(needed);
  if (ir::is_true(needed)) return stage;
  ir::ExprMap<Expr> sent;
  for (const Destination& to : reduction.destinations()) sent[to.axis] = to.index;
  const Expr at_update = ir::substitute(needed, sent);
  const Tuple& identity = reduction.combiner->identity;
  for (std::size_t i = 0; i < identity.size(); ++i) {
    reduction.values[i] = select(at_update, reduction.values[i], identity[i]);
    if (reduction.initial.empty()) continue;
    reduction.initial[i] = select(needed, reduction.initial[i], identity[i]);
  }
  if (stage.is_scatter() && ir::equal(at_update, needed)) {
    reduction.where = all_hold({needed, reduction.where});
  }
  return stage;
}

// Takes the gradients of one stage's values to the tensors that it reads.
class StageRule {
 public:
  StageRule(const Key& key, Adjoints& adjoints)
      : key_(key), stage_(*key), axes_(axes_of(stage_)), adjoints_(adjoints) {}

  void apply() {
    std::vector<Terms> gradients;
    for (int i = 0; i < std::ssize(stage_.body); ++i) {
      gradients.push_back(adjoints_.at({key_, i}, point_of(axes_)));
    }
    const auto is_wanted = [&](const Expr& read) { return adjoints_.wants(read); };
    const auto reads = std::ranges::count_if(reads_of(stage_), is_wanted);
    if (reads == 0 || std::ranges::all_of(gradients, &Terms::empty)) return;
    if (stage_.is_fold()) refuse(stage_.name, "it is a fold. Write it with reductions or scans");
    if (stage_.reduction) prepare_reduction();

    for (int i = 0; i < std::ssize(gradients); ++i) {
      Terms& gradient = gradients[i];
      if (are_many(gradient) || (reads > 1 && is_costly(gradient))) {
        const Result result{"d_" + Tensor(key_, i).name(), axes_, working_type(stage_.types[i])};
        gradient = adjoints_.builder().store(result, gradient);
      }
      if (!gradient.empty()) through_body(i, gradient);
    }
    if (std::ranges::all_of(seeds_, &Terms::empty)) return;
    if (stage_.scan() != nullptr) return add_through_scan(stage_, seeds_, adjoints_);
    add_through_reduction(stage_, seeds_, results_, adjoints_);
  }

 private:
  Expr own_element(int i) const { return Tensor(key_, i)(point_of(axes_)); }

  // Whether each element takes a math function or a division.
  bool is_costly(const Terms& terms) const {
    const auto has_function = [&](const Factor& factor) {
      const auto has_axis = [&](const Axis& axis) { return ir::uses(factor.base, axis.var); };
      return ir::contains(factor.base, ir::is_costly) && std::ranges::all_of(axes_, has_axis);
    };
    return std::ranges::any_of(
        terms, [&](const Term& term) { return std::ranges::any_of(term.factors, has_function); });
  }

  // A result that the stage does not store as it is comes from a copy of the reduction.
  void prepare_reduction() {
    stage_ = with_guarded_reduction(stage_);
    const Reduction& reduction = *stage_.reduction;
    const std::vector<Tensor> copy = reduced_like(
        stage_, stage_.name + "_reduced", reduction.combiner, reduction.values, reduction.initial);
    for (std::size_t i = 0; i < copy.size(); ++i) {
      // A sum that is only rounded is close enough. An extremum is compared with, so it is not.
      const bool is_sum = reduction.combiner->single_op(i) == Op::add;
      const auto own = std::ranges::find_if(stage_.body, [&](const Expr& value) {
        return ir::equal(is_sum && value->type.is_float() ? without_casts(value) : value,
                         reduction.results[i]);
      });
      results_.push_back(own == stage_.body.end()
                             ? copy[i](point_of(axes_))
                             : cast(copy[i].type(), own_element(own - stage_.body.begin())));
    }
    adjoints_.builder().logarithms().note_results(key_, results_);
    seeds_.resize(copy.size());
    const auto is_wanted = [&](const Expr& leaf) { return adjoints_.wants(leaf); };
    reduction_varies_ =
        std::ranges::any_of(joined(reduction.values, reduction.initial),
                            [&](const Expr& value) { return ir::contains(value, is_wanted); });
  }

  void through_body(int i, const Terms& gradient) {
    const std::vector<Var> results =
        stage_.reduction ? stage_.reduction->results : std::vector<Var>();
    const auto varies = [&](const Expr& leaf) {
      return adjoints_.wants(leaf) || (reduction_varies_ && ir::is_among(leaf, results));
    };
    note_quotient(i);
    for (const auto& [leaf, found] :
         chain_rule({stage_.name, stage_.body[i], own_element(i)}, gradient, varies)) {
      const Terms terms = substituted(found, ir::zipped(results, results_));
      const auto result = std::ranges::find_if(results, std::bind_front(ir::ExprEqual(), leaf));
      if (result == results.end()) {
        adjoints_.add(ir::substitute(leaf, ir::zipped(results, results_)), terms, axes_);
      } else {
        add_terms(seeds_[result - results.begin()], terms);
      }
    }
  }

  void note_quotient(int i) {
    const Expr& value = stage_.body[i];
    if (stage_.reduction || value->op != Op::div || value->args[0]->op != Op::read) return;
    const Tensor dividend = tensor_of(value->args[0]);
    if (std::ranges::equal(value->args[0]->args, stage_.axes, ir::ExprEqual()) &&
        arith::same_shape(dividend.shape(), stage_.shape)) {
      adjoints_.builder().note(dividend, Quotient{stage_.axes, value->args[1], own_element(i)});
    }
  }

  Key key_;
  Definition stage_;
  Axes axes_;
  Adjoints& adjoints_;
  // For each result of the reduction: a read of it, and its gradient.
  Tuple results_;
  std::vector<Terms> seeds_;
  bool reduction_varies_ = false;
};

std::vector<Tensor> derive(const std::vector<Tensor>& outputs, const std::vector<Tensor>& inputs,
                           const std::vector<Tensor>& cotangents, const Saved& saved) {
  const std::vector<Key> stages = dependencies(outputs);
  Adjoints adjoints(wanted_stages(stages, outputs, inputs));
  for (const auto& [stage, values] : saved) {
    if (std::ranges::count(outputs, stage) > 0) adjoints.builder().logarithms().add(stage);
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    Axes axes;
    for (const Expr& size : outputs[i].shape()) axes.push_back({Var("i"), size});
    const Index element = point_of(axes);
    adjoints.add(outputs[i](element), {times(Term(), cotangents[i](element))}, axes);
  }
  for (const Key& stage : std::views::reverse(stages)) StageRule(stage, adjoints).apply();

  std::vector<Tensor> gradients;
  for (const Tensor& input : inputs) {
    gradients.push_back(compute("d_" + input.name(), input.shape(), [&](const Index& element) {
      return adjoints.builder().expression(adjoints.at(input, element), input.type());
    }));
  }
  std::set<const Definition*> given;
  for (const Key& stage : stages) given.insert(stage.get());
  for (const Key& stage : dependencies(cotangents)) given.insert(stage.get());
  return merge_sums(gradients, given);
}

// The same tensors, computed from the saved values wherever they were from those stages.
std::vector<Tensor> from_saved(std::vector<Tensor> tensors, const Saved& saved) {
  std::map<Key, Key> copies;
  const auto replacement = [&](const Tensor& tensor) -> Tensor {
    const auto pair = std::ranges::find(saved, tensor, &Saved::value_type::first);
    if (pair != saved.end()) return pair->second;
    const auto copy = copies.find(tensor.definition());
    return copy != copies.end() ? Tensor(copy->second, tensor.component()) : tensor;
  };
  for (const Key& stage : dependencies(tensors)) {
    const auto stays = [&](const Expr& read) {
      return replacement(tensor_of(read)) == tensor_of(read);
    };
    if (std::ranges::all_of(reads_of(*stage), stays)) continue;
    Definition copy = *stage;
    replace_reads(copy, nullptr,
                  [&](const Expr& read) { return replacement(tensor_of(read))(read->args); });
    copies[stage] = stage_of(std::move(copy)).definition();
  }
  for (Tensor& tensor : tensors) tensor = replacement(tensor);
  return tensors;
}

}  // namespace
}  // namespace tensor::autodiff

std::vector<Tensor> gradients(const std::vector<Tensor>& outputs, const std::vector<Tensor>& inputs,
                              const std::vector<Tensor>& cotangents,
                              const std::vector<std::pair<Tensor, Tensor>>& saved) {
  tensor::autodiff::check_arguments(outputs, inputs, cotangents);
  tensor::autodiff::check_saved(saved, outputs);
  std::vector<Tensor> derived = tensor::autodiff::derive(outputs, inputs, cotangents, saved);
  return saved.empty() ? derived : tensor::autodiff::from_saved(std::move(derived), saved);
}

}  // namespace warpfold
