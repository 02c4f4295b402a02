#include "tensor/recurrence.h"

#include <fmt/core.h>

#include <algorithm>

#include "arith/simplify.h"
#include "tensor/index.h"
#include "tensor/reads.h"
#include "tensor/shapes.h"
#include "warpfold/error.h"
#include "warpfold/recurrence.h"

namespace warpfold {
namespace tensor {
namespace {

// Nothing if some stage reads another position along the axis than its own.
std::optional<Followers> follow(const Definition& fold, const Stages& each_step, int axis) {
  Followers followers;
  for (const auto& [state, next] : carried(fold)) followers[state.definition().get()] = axis;
  for (const auto& stage : each_step) {
    if (stage->has_inner_stages()) return std::nullopt;
    for (const Expr& read : reads_of(*stage)) {
      const auto source = followers.find(tensor_of(read).definition().get());
      if (source == followers.end()) continue;
      const Expr& index = read->args[source->second];
      const auto own = std::ranges::find(stage->axes, index.node(), &Var::node);
      const int position = static_cast<int>(own - stage->axes.begin());
      if (own == stage->axes.end() || stage->is_scatter() || stage->scans_along(index) ||
          !same_size(stage->shape[position], fold.shape[axis]) ||
          followers.emplace(stage.get(), position).first->second != position) {
        return std::nullopt;
      }
    }
  }
  const Tuple& results = fold.reduction->values;
  for (std::size_t i = 0; i < results.size(); ++i) {
    const auto found = followers.find(tensor_of(results[i]).definition().get());
    if (found == followers.end() || (i < fold.types.size() && found->second != axis)) {
      return std::nullopt;
    }
  }
  return followers;
}

// Names each stage at the fold's own index along the independent axes.
void mark_independent_axes(Definition& fold) {
  const Stages each_step = inner_stages(fold).each_step;
  std::vector<Followers> taken;
  for (int axis = 0; axis < std::ssize(fold.axes); ++axis) {
    const std::optional<Followers> followers = follow(fold, each_step, axis);
    const auto shares_an_axis = [&](const Followers& other) {
      return std::ranges::any_of(
          other, [&](const auto& entry) { return followers->at(entry.first) == entry.second; });
    };
    if (!followers || std::ranges::any_of(taken, shares_an_axis)) continue;
    taken.push_back(*followers);
    for (Tuple* names : {&fold.reduction->initial, &fold.reduction->values}) {
      for (Expr& name : *names) {
        const Tensor stage = tensor_of(name);
        name =
            stage(replaced(name->args, followers->at(stage.definition().get()), fold.axes[axis]));
      }
    }
  }
}

Tensor copy_of(const std::string& name, const Tensor& tensor) {
  return compute(name, tensor.shape(), [&](const Index& i) { return tensor(i); });
}

// It is written as a fold of values with no axis of steps, so that nothing inlines or fuses it.
Tensor written_by(const std::string& name, const Shape& shape, const Tensor& fold, Tuple where) {
  const Reduction& steps = *fold.definition()->reduction;
  const DType type = steps.values[where[0]->integer]->type;
  Definition stage =
      *compute(name, shape, [&](const Index&) { return cast(type, 0); }).definition();
  stage.reduction = {.combiner = steps.combiner,
                     .values = std::move(where),
                     .initial = {fold(Index(fold.rank(), 0))},
                     .kind = ValueFold{}};
  return stage_of(std::move(stage));
}

Tensor history_of(const std::string& name, const Tensor& fold, std::size_t position, int axis) {
  const Reduction& steps = *fold.definition()->reduction;
  const Tensor output = tensor_of(steps.values[position]);
  if (axis < 0 || axis > output.rank()) {
    throw InputError(fmt::format("{} has {} axes, so the steps cannot become axis {}",
                                 output.name(), output.rank(), axis));
  }
  const Shape shape = inserted(output.shape(), axis, steps.axes.back().extent);
  return written_by(name, shape, fold, {position, axis});
}

}  // namespace

bool is_recurrence(const Definition& stage) {
  if (!stage.has_inner_stages() || stage.body.size() != stage.reduction->initial.size()) {
    return false;
  }
  const Index own(stage.axes.begin(), stage.axes.end());
  const auto is_whole_state = [&](const Expr& value, const Expr& name) {
    const Tensor state = tensor_of(name);
    return arith::same_shape(state.shape(), stage.shape) && ir::equal(value, state(own));
  };
  return std::ranges::equal(stage.body, stage.reduction->initial, is_whole_state) &&
         inner_stages(stage).captured.empty();
}

std::map<int, Followers> independent_axes(const Definition& recurrence) {
  const Stages each_step = inner_stages(recurrence).each_step;
  const Index& index = recurrence.reduction->initial[0]->args;
  std::map<int, Followers> axes;
  for (int axis = 0; axis < std::ssize(index); ++axis) {
    if (!index[axis].constant()) axes[axis] = follow(recurrence, each_step, axis).value();
  }
  return axes;
}

std::optional<History> as_history(const Definition& stage) {
  if (stage.as<ValueFold>() == nullptr || !stage.reduction->axes.empty()) return std::nullopt;
  const Tensor fold = tensor_of(stage.reduction->initial[0]);
  const Tuple& where = stage.reduction->values;
  History history{fold, tensor_of(fold.definition()->reduction->values[where[0]->integer])};
  if (where.size() > 1) history.axis = static_cast<int>(where[1]->integer);
  return history;
}

Tensor step_totals(const std::string& name, const Shape& shape, const Tensor& fold,
                   std::size_t position) {
  return written_by(name, shape, fold, {position});
}

}  // namespace tensor

Steps recurrence(const std::string& name, const std::vector<Tensor>& initial, const Expr& count,
                 const std::function<Steps(const Var&, const std::vector<Tensor>&)>& next,
                 const std::vector<int>& axes) {
  const auto is_like_first = [&](const Tensor& tensor) {
    return arith::same_shape(tensor.shape(), initial[0].shape());
  };
  if (initial.empty() || !std::ranges::all_of(initial, is_like_first)) {
    throw InputError(name + " needs a state of one or more tensors, which have one shape");
  }
  // The count becomes a size, and so is checked as one.
  const Expr steps = placeholder(name, {count}, boolean).shape()[0];
  std::vector<Tensor> state;
  for (const Tensor& first : initial) state.push_back(tensor::copy_of("state", first));
  const Var step("step");
  Steps one = next(step, state);
  if (!axes.empty() && axes.size() != one.outputs.size()) {
    throw InputError(fmt::format("a step of {} has {} outputs, but {} axes are given for them",
                                 name, one.outputs.size(), axes.size()));
  }
  // What a step returns is computed inside the kernel, so one that others may read is copied.
  for (std::vector<Tensor>* list : {&one.state, &one.outputs}) {
    for (Tensor& given : *list) {
      const auto is_state = [&](const Expr& read) {
        return std::ranges::count(state, tensor::tensor_of(read)) > 0;
      };
      const auto reads_state = [&](const auto& stage) {
        return std::ranges::any_of(tensor::reads_of(*stage), is_state);
      };
      if (std::ranges::none_of(tensor::dependencies({given}), reads_state)) {
        given = tensor::copy_of(given.name(), given);
      }
    }
  }

  tensor::Definition fold = *compute(name, state[0].shape(),
                                     [&](const Index& i) {
                                       Tuple last;
                                       for (const Tensor& tensor : state) last.push_back(tensor(i));
                                       return last;
                                     })[0]
                                 .definition();
  fold.reduction = tensor::fold_of(state, one.state, {step, 0, steps});
  for (const Tensor& output : one.outputs) {
    fold.reduction->values.push_back(output(Index(output.rank(), 0)));
  }
  tensor::check_inner_stages(fold);
  tensor::mark_independent_axes(fold);

  Steps all;
  const auto shared = std::make_shared<const tensor::Definition>(std::move(fold));
  for (int i = 0; i < std::ssize(state); ++i) all.state.emplace_back(shared, i);
  for (std::size_t i = 0; i < one.outputs.size(); ++i) {
    all.outputs.push_back(tensor::history_of(one.outputs[i].name() + "_steps", all.state[0],
                                             state.size() + i, axes.empty() ? 0 : axes[i]));
  }
  return all;
}

}  // namespace warpfold
