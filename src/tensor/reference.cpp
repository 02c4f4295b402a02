#include "tensor/reference.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <utility>

#include "runtime/index_error.h"
#include "tensor/definition.h"
#include "tensor/recurrence.h"
#include "tensor/tape.h"

namespace warpfold::tensor {
namespace {

using Values = std::vector<Value>;
using Failure = std::optional<runtime::IndexError>;
using Variables = ir::ExprMap<Value>;

bool is_output(const Parameter& parameter) {
  return parameter.tensor.definition() && !parameter.tensor.definition()->is_input();
}

std::vector<Value*> declare(const std::vector<Var>& vars, Variables& variables) {
  std::vector<Value*> places;
  for (const Var& var : vars) places.push_back(&variables[var]);
  return places;
}

void assign(const std::vector<Value*>& places, const Values& values) {
  for (std::size_t i = 0; i < places.size(); ++i) *places[i] = values[i];
}

void keep(const std::vector<Array>& arrays, const std::vector<Array>& errors, std::int64_t offset,
          const Values& values) {
  for (std::size_t i = 0; i < arrays.size(); ++i) store(arrays[i], offset, values[i]);
  for (std::size_t i = 0; i < errors.size(); ++i)
    errors[i].data<double>()[offset] = values[i].error;
}

// Evaluates a reduction of any kind, for the element that the stage's axes are set to.
class Folder {
 public:
  Folder(const Reduction& reduction, Variables& variables, const Tape::Environment& environment)
      : earlier_(declare(reduction.combiner->earlier, variables)),
        later_(declare(reduction.combiner->later, variables)),
        results_(declare(reduction.results, variables)),
        axes_(compile_axes(reduction, variables, environment)),
        identity_(reduction.combiner->identity, environment),
        combine_(reduction.combiner->result, environment),
        initial_(reduction.initial, environment),
        where_({reduction.where}, environment),
        values_(reduction.values, environment),
        indices_(indices_of(reduction), environment) {}

  void restart() {
    total_ = identity_.run();
    error_.reset();
  }

  bool has_failed() const { return error_.has_value(); }

  void accumulate() {
    deferring(error_, [&] { each_point([&] { total_ = combine(total_, values_.run()); }); });
  }

  // One element of a scatter. A read out of range in its own values spoils no other element.
  struct Total {
    Values values;
    Failure error;
  };

  // Applies a scatter's updates. `element` gives the place in `totals` for their indices.
  void send(std::vector<Total>& totals, const std::function<std::int64_t(const Values&)>& element) {
    deferring(error_, [&] {
      each_point([&] {
        Total& total = totals[element(indices_.run())];
        deferring(total.error, [&] { total.values = combine(total.values, values_.run()); });
      });
    });
  }

  void fold() {
    deferring(error_, [&] {
      assign(results_, initial_.run());
      mark_results(error_);
      each_point([&] { assign(results_, values_.run()); });
    });
    mark_results(error_);
  }

  Total start() {
    Total first{identity_.run()};
    deferring(first.error, [&] {
      if (const Values& initial = initial_.run(); !initial.empty()) first.values = initial;
    });
    return first;
  }

  void publish(const Total& total) {
    assign(results_, total.values);
    mark_results(error_ ? error_ : total.error);
  }

  void publish() {
    deferring(error_, [&] {
      const Values& initial = initial_.run();
      assign(results_, initial.empty() ? total_ : combine(initial, total_));
    });
    mark_results(error_);
  }

 private:
  struct Axis {
    Value* var;
    Tape bounds;
  };

  // An index out of range is an error only if the body takes a branch that uses the result.
  template <class Work>
  static void deferring(Failure& failure, const Work& work) {
    try {
      if (!failure) work();
    } catch (const runtime::IndexError& error) {
      failure = error;
    }
  }

  void mark_results(const Failure& failure) {
    for (Value* result : results_) result->failure = failure ? &*failure : nullptr;
  }

  static std::vector<Axis> compile_axes(const Reduction& reduction, Variables& variables,
                                        const Tape::Environment& environment) {
    std::vector<Axis> axes;
    for (const ReduceAxis& axis : reduction.axes) {
      axes.push_back({&variables[axis.var], Tape({axis.begin, axis.extent}, environment)});
    }
    return axes;
  }

  static Tuple indices_of(const Reduction& reduction) {
    Tuple indices;
    for (const Destination& to : reduction.destinations()) indices.push_back(to.index);
    return indices;
  }

  // Every point of the axes from `level` inwards, at which there is something to combine.
  template <class Visitor>
  void each_point(const Visitor& visitor, std::size_t level = 0) {
    if (level == axes_.size()) {
      if (where_.run()[0].integer != 0) visitor();
      return;
    }
    const Values& bounds = axes_[level].bounds.run();
    for (std::int64_t i = 0; i < bounds[1].integer; ++i) {
      axes_[level].var->integer = bounds[0].integer + i;
      each_point(visitor, level + 1);
    }
  }

  const Values& combine(const Values& earlier, const Values& later) {
    assign(earlier_, earlier);
    assign(later_, later);
    return combine_.run();
  }

  std::vector<Value*> earlier_;
  std::vector<Value*> later_;
  std::vector<Value*> results_;
  std::vector<Axis> axes_;
  Tape identity_;
  Tape combine_;
  Tape initial_;
  Tape where_;
  Tape values_;
  Tape indices_;
  Values total_;
  Failure error_;
};

// Calls `write` for each element of a scatter, whose row-major layout is that of `output`.
void scatter_into(const Array& output, const Definition& stage, const std::vector<Value*>& axes,
                  Folder& folder, const std::function<void(std::int64_t)>& write) {
  const auto each_element = [&](const auto& visitor) {
    for (std::int64_t offset = 0; offset < output.size(); ++offset) {
      for (std::size_t d = 0; d < axes.size(); ++d) {
        axes[d]->integer = offset / output.strides()[d] % output.shape()[d];
      }
      visitor(offset);
    }
  };
  std::vector<std::size_t> along;
  for (const Destination& to : stage.reduction->destinations()) {
    const auto is_axis = [&](const Var& axis) { return ir::equal(axis, to.axis); };
    along.push_back(std::ranges::find_if(stage.axes, is_axis) - stage.axes.begin());
  }
  // The elements that differ only along those axes share their updates.
  std::vector<Folder::Total> totals(output.size());
  const std::function<void(std::size_t, std::int64_t, const std::function<void(std::int64_t)>&)>
      each_destination = [&](std::size_t level, std::int64_t offset, const auto& visitor) {
        if (level == along.size()) return visitor(offset);
        const std::size_t d = along[level];
        for (std::int64_t i = 0; i < output.shape()[d]; ++i) {
          axes[d]->integer = i;
          each_destination(level + 1, offset + i * output.strides()[d], visitor);
        }
      };
  each_element([&](std::int64_t corner) {
    if (std::ranges::any_of(along, [&](std::size_t d) { return axes[d]->integer != 0; })) return;
    folder.restart();
    each_destination(0, corner, [&](std::int64_t offset) { totals[offset] = folder.start(); });
    folder.send(totals, [&](const Values& indices) {
      std::int64_t offset = corner;
      for (std::size_t i = 0; i < along.size(); ++i) {
        const std::int64_t index = indices[i].integer;
        if (index < 0 || index >= output.shape()[along[i]]) {
          throw runtime::IndexError(
              fmt::format("in a scatter, the index {} is out of range for {}, whose shape is [{}]",
                          index, stage.name, fmt::join(output.shape(), ", ")));
        }
        offset += index * output.strides()[along[i]];
      }
      return offset;
    });
    each_destination(0, corner, [&](std::int64_t offset) {
      folder.publish(totals[offset]);
      write(offset);
    });
  });
}

class Evaluator {
 public:
  explicit Evaluator(ReferenceOptions options) : options_(options) {}

  void bind(const std::vector<std::pair<Parameter, Argument>>& arguments) {
    for (const auto& [parameter, argument] : arguments) {
      if (parameter.scalar.defined()) bind_scalar(parameter.scalar, argument);
    }
    for (const auto& [parameter, argument] : arguments) {
      if (!parameter.scalar.defined()) bind_tensor(parameter.tensor, argument);
    }
    for (const auto& [parameter, argument] : arguments) {
      if (parameter.scalar.defined()) continue;
      const auto shape = sizes(parameter.tensor.shape());
      if (!std::ranges::equal(shape, argument.shape)) {
        throw InputError(fmt::format("{} must have the shape [{}], but has [{}]",
                                     parameter.tensor.name(), fmt::join(shape, ", "),
                                     fmt::join(argument.shape, ", ")));
      }
    }
  }

  void compute(const Stages& stages) {
    for (const auto& stage : stages) {
      if (!stage->is_input()) compute(*stage);
    }
  }

  void compute(const Definition& stage) {
    const std::vector<std::int64_t> shape = sizes(stage.shape);
    std::vector<Array>& arrays = arrays_[&stage];
    arrays.clear();
    errors_[&stage].clear();
    for (const DType type : stage.types) {
      const DType wide = type.is_complex() ? c128 : f64;
      arrays.emplace_back(shape, options_.in_f64 && type.part().is_float() ? wide : type);
      if (options_.error_bounds != nullptr) errors_[&stage].emplace_back(shape, f64);
    }

    if (stage.has_inner_stages()) return fold_tensors(stage, arrays);
    if (const auto history = as_history(stage)) return stack_steps(*history, stage);

    Variables variables = scalars_;
    const Tape::Environment environment = environment_of(variables);
    const std::vector<Value*> axes = declare(stage.axes, variables);
    std::optional<Folder> folder;
    if (stage.reduction) folder.emplace(*stage.reduction, variables, environment);
    Tape body(stage.body, environment);
    const std::vector<Array>& errors = errors_.at(&stage);
    const auto write = [&](std::int64_t offset) {
      if (stage.is_fold()) {
        folder->fold();
      } else if (folder && !stage.is_scatter()) {
        folder->publish();
      }
      keep(arrays, errors, offset, body.run());
    };
    if (stage.is_scatter()) return scatter_into(arrays[0], stage, axes, *folder, write);

    // Elements are taken a line at a time. A line runs along the scan axis, or is one element.
    std::optional<std::size_t> along;
    for (std::size_t d = 0; d < axes.size(); ++d) {
      if (stage.scans_along(stage.axes[d])) along = d;
    }
    const std::int64_t length = along ? shape[*along] : 1;
    const std::int64_t lines = arrays[0].size() / std::max<std::int64_t>(length, 1);
    const Scan scan = along ? *stage.scan() : Scan{};
    for (std::int64_t line = 0; line < lines; ++line) {
      if (folder) folder->restart();
      for (std::int64_t step = 0; step < length; ++step) {
        std::int64_t offset = 0;
        std::int64_t rest = line;
        for (std::size_t d = axes.size(); d-- > 0;) {
          axes[d]->integer = d == along ? (scan.reverse ? length - 1 - step : step)
                                        : std::exchange(rest, rest / shape[d]) % shape[d];
          offset += axes[d]->integer * arrays[0].strides()[d];
        }
        if (scan.exclusive) write(offset);
        if (folder && !stage.is_fold()) folder->accumulate();
        // An exclusive scan's last element is in no result, but a kernel reads it all the same.
        if (!scan.exclusive || (folder && folder->has_failed())) write(offset);
      }
    }
  }

  Array array_of(const Tensor& tensor) const {
    const auto found = arrays_.find(tensor.definition().get());
    if (found != arrays_.end()) return found->second.at(tensor.component());
    throw InputError("the input " + tensor.name() + " is read but is not a parameter. Add it");
  }

  // No array for an input, which is exact.
  Array errors_of(const Tensor& tensor) const {
    const auto found = errors_.find(tensor.definition().get());
    return found != errors_.end() ? found->second.at(tensor.component()) : Array();
  }

 private:
  // The values, and their errors, of the stages that are one step's outputs.
  using StepOutputs =
      std::map<const Definition*, std::pair<std::vector<Array>, std::vector<Array>>>;

  // Gives the stage's axes that `is_chosen` every value in turn, as if they were scalars.
  void each_value(const Definition& stage, const std::function<bool(const Var&)>& is_chosen,
                  const std::function<void()>& visitor, std::size_t d = 0) {
    if (d == stage.axes.size()) return visitor();
    if (!is_chosen(stage.axes[d])) return each_value(stage, is_chosen, visitor, d + 1);
    for (std::int64_t i = 0; i < arrays_.at(&stage)[0].shape()[d]; ++i) {
      scalars_[stage.axes[d]].integer = i;
      each_value(stage, is_chosen, visitor, d + 1);
    }
  }

  void fold_tensors(const Definition& stage, const std::vector<Array>& arrays) {
    const InnerStages inner = inner_stages(stage);
    const ReduceAxis& steps = stage.reduction->axes.back();
    const auto is_captured = [&](const Var& axis) { return inner.captured.contains(axis); };
    const std::vector<Value*> axes = declare(stage.axes, scalars_);
    each_value(stage, is_captured, [&] {
      compute(inner.before);
      const Tuple& given = stage.reduction->values;
      const std::span outputs = std::span(given).subspan(stage.reduction->initial.size());
      std::vector<StepOutputs>& kept = steps_[&stage] = {};
      for (std::int64_t step = 0, count = sizes({steps.extent})[0]; step < count; ++step) {
        scalars_[steps.var].integer = step;
        compute(inner.each_step);
        if (!outputs.empty()) kept.emplace_back();
        for (const Expr& name : outputs) {
          const Definition* output = tensor_of(name).definition().get();
          kept.back()[output] = {arrays_.at(output), errors_.at(output)};
        }
        for (const auto& [state, next] : carried(stage)) {
          arrays_.at(state.definition().get())[state.component()] = array_of(next);
          if (options_.error_bounds == nullptr) continue;
          errors_.at(state.definition().get())[state.component()] = errors_of(next);
        }
      }
      Tape body(stage.body, environment_of(scalars_));
      each_value(stage, std::not_fn(is_captured), [&] {
        std::int64_t offset = 0;
        for (std::size_t d = 0; d < axes.size(); ++d) {
          offset += axes[d]->integer * arrays[0].strides()[d];
        }
        keep(arrays, errors_.at(&stage), offset, body.run());
      });
    });
  }

  void stack_steps(const History& history, const Definition& stage) {
    const int axis = history.axis.value();
    const auto place = [&](const Array& whole, std::int64_t step, const Array& part) {
      const std::int64_t run = whole.strides()[axis];
      const std::int64_t bytes = whole.type().bytes();
      for (std::int64_t start = 0; start < part.size(); start += run) {
        std::copy_n(part.data<char>() + start * bytes, run * bytes,
                    whole.data<char>() + (start * whole.shape()[axis] + step * run) * bytes);
      }
    };
    std::int64_t step = 0;
    for (const StepOutputs& outputs : steps_.at(history.recurrence.definition().get())) {
      const auto& [values, errors] = outputs.at(history.output.definition().get());
      const int component = history.output.component();
      place(arrays_.at(&stage)[0], step, values[component]);
      if (!errors.empty()) place(errors_.at(&stage)[0], step, errors[component]);
      ++step;
    }
  }

  void bind_scalar(const Var& scalar, const Argument& argument) {
    const bool is_real = argument.kind == Argument::Kind::real;
    if (argument.kind == Argument::Kind::tensor || (is_real && !scalar->type.is_float())) {
      throw InputError(
          fmt::format("{} must be a scalar of type {}", scalar.name(), scalar->type.name()));
    }
    scalars_[scalar] =
        convert({argument.integer, argument.real}, is_real ? f64 : i64, scalar->type);
  }

  void bind_tensor(const Tensor& tensor, const Argument& argument) {
    const bool is_input = tensor.definition()->is_input();
    const DType type = tensor.type().is_index() ? i64 : tensor.type();
    if (argument.kind != Argument::Kind::tensor || std::ssize(argument.shape) != tensor.rank() ||
        (is_input && (argument.device != Device{} ||
                      (argument.type != type && argument.type != tensor.type())))) {
      throw InputError(fmt::format("{} must be a CPU tensor of type {} and rank {}", tensor.name(),
                                   type.name(), tensor.rank()));
    }
    for (int d = 0; d < tensor.rank(); ++d) {
      const Expr& size = tensor.shape()[d];
      if (size->op == ir::Op::variable) scalars_.emplace(size, Value{.integer = argument.shape[d]});
    }
    if (!is_input) return;
    std::vector<std::int64_t> strides;
    if (argument.strides != nullptr)
      strides.assign(argument.strides, argument.strides + tensor.rank());
    arrays_[tensor.definition().get()] = {Array::view(
        argument.data, {argument.shape.begin(), argument.shape.end()}, type, {}, strides)};
  }

  Tape::Environment environment_of(const Variables& variables) const {
    Tape::Environment environment{
        .variable =
            [&variables](const Expr& variable) {
              const auto found = variables.find(variable);
              if (found != variables.end()) return &found->second;
              throw InputError(variable->name + " has no value. Make it a parameter");
            },
        .tensor = [this](const Expr& read) { return array_of(tensor_of(read)); },
        .in_f64 = options_.in_f64};
    if (options_.error_bounds != nullptr) {
      environment.errors = [this](const Expr& e) { return errors_of(tensor_of(e)).data<double>(); };
    }
    return environment;
  }

  std::vector<std::int64_t> sizes(const Shape& shape) const {
    Tape tape(shape, environment_of(scalars_));
    std::vector<std::int64_t> result;
    for (const Value size : tape.run()) result.push_back(std::max<std::int64_t>(size.integer, 0));
    return result;
  }

  ReferenceOptions options_;
  Variables scalars_;
  std::map<const Definition*, std::vector<Array>> arrays_;
  std::map<const Definition*, std::vector<Array>> errors_;
  std::map<const Definition*, std::vector<StepOutputs>> steps_;  // For each recurrence.
};

}  // namespace

std::vector<Array> evaluate(const std::vector<Parameter>& parameters,
                            std::span<const Argument> arguments, ReferenceOptions options) {
  std::vector<Tensor> outputs;
  for (const Parameter& parameter : parameters) {
    if (is_output(parameter)) outputs.push_back(parameter.tensor);
  }
  const bool with_outputs = arguments.size() == parameters.size();
  if (!with_outputs && arguments.size() + outputs.size() != parameters.size()) {
    throw InputError(fmt::format("expected {} arguments, or {} without the outputs, but got {}",
                                 parameters.size(), parameters.size() - outputs.size(),
                                 arguments.size()));
  }
  std::vector<std::pair<Parameter, Argument>> pairs;
  for (const Parameter& parameter : parameters) {
    if (with_outputs || !is_output(parameter))
      pairs.emplace_back(parameter, arguments[pairs.size()]);
  }

  Evaluator evaluator(options);
  evaluator.bind(pairs);
  evaluator.compute(without_inner_stages(dependencies(outputs)));
  std::vector<Array> results;
  for (const Tensor& output : outputs) {
    results.push_back(evaluator.array_of(output));
    if (options.error_bounds != nullptr)
      options.error_bounds->push_back(evaluator.errors_of(output));
  }
  return results;
}

}  // namespace warpfold::tensor
