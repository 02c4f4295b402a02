// Checks the views of a traversal, and traces its function.
#include "warpfold/views.h"

#include <fmt/format.h>

#include <algorithm>

#include "arith/simplify.h"
#include "ir/program.h"
#include "runtime/arrays/layout.h"
#include "schedules/operators/views/formula.h"

namespace warpfold {
namespace {

using Sizes = std::vector<std::int64_t>;

std::string text(const Sizes& sizes) { return fmt::format("[{}]", fmt::join(sizes, ", ")); }

using runtime::layout_of;

bool overlap(const Array& a, const Array& b) {
  return a.size() != 0 && b.size() != 0 && runtime::overlap(layout_of(a), layout_of(b));
}

Sizes common_shape(const std::vector<Operand>& inputs) {
  Sizes shape;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const auto* array = std::get_if<Array>(&inputs[i]);
    if (array == nullptr) continue;
    Sizes wider = array->shape();
    if (wider.size() < shape.size()) wider.insert(wider.begin(), shape.size() - wider.size(), 1);
    for (std::size_t d = 0; d < shape.size(); ++d) {
      std::int64_t& size = wider[wider.size() - shape.size() + d];
      if (size == 1) size = shape[d];
      if (shape[d] == 1 || shape[d] == size) continue;
      throw InputError(
          fmt::format("input {} has the shape {}, which does not broadcast with the {} before it",
                      i, text(array->shape()), text(shape)));
    }
    shape = std::move(wider);
  }
  return shape;
}

// Vectors and tiles are wasted on a short run of memory unless its length is known, so a traversal
// that is large enough to care gets a kernel for that length.
std::vector<std::optional<std::int64_t>> fixed_sizes(const ops::ViewLoops& nest) {
  constexpr double large = 1 << 16;
  constexpr std::int64_t short_run = 64;
  double elements = 1;
  for (const ops::ViewLoop& loop : nest.loops) elements *= static_cast<double>(loop.size);
  std::vector<std::optional<std::int64_t>> sizes(nest.loops.size());
  for (const ops::LoopedView& view : nest.views) {
    if (elements < large || view.axes.empty()) continue;
    const std::size_t fastest = view.axes.back().loop;
    if (nest.loops[fastest].size < short_run) sizes[fastest] = nest.loops[fastest].size;
  }
  return sizes;
}

// f16 and bf16 accumulate in f32.
DType accumulator_type(const Expr& value, DType output) {
  const DType type = select(true, value, Var("output", output)).type();
  return type.is_float() && type.bits < 32 ? f32 : type;
}

}  // namespace

Tuple ElementFunction::operator()(const Tuple& elements) const {
  if (arity_ < 0 || arity_ == std::ssize(elements)) return call_(elements);
  throw InputError(
      fmt::format("the function takes {} element{}, but is given {}. Give it one for each input",
                  arity_, arity_ == 1 ? "" : "s", elements.size()));
}

struct Traversal::State {
  State(const Views& outputs, const std::vector<Operand>& inputs, const ElementFunction& function,
        const ViewReduction* reduction)
      : arrays(outputs), output_count(outputs.size()) {
    check_views(inputs);
    set_axes(reduction != nullptr ? common_shape(inputs) : outputs[0].shape(), reduction);
    Tuple elements;
    for (std::size_t i = 0; i < inputs.size(); ++i) elements.push_back(add_input(inputs, i));
    formula.values = function(elements);
    if (formula.values.size() != output_count) {
      throw InputError(
          fmt::format("the function gives {} values for {} outputs. Return one for each",
                      formula.values.size(), output_count));
    }
    if (reduction != nullptr) add_reduction(*reduction);
    for (std::size_t v = 0; v < output_count && reduction == nullptr; ++v) {
      formula.values[v] = cast(arrays[v].type(), formula.values[v]);
    }
    arrange();
  }

  void check_views(const std::vector<Operand>& inputs) const {
    if (arrays.empty()) throw InputError("a traversal needs at least one output");
    const auto check = [&](const Array& array, std::string_view role, std::size_t i) {
      if (array.data() == nullptr && array.size() != 0) {
        throw InputError(
            fmt::format("{} {} has no data. Construct it with a shape and a type", role, i));
      }
      if (array.device() == arrays[0].device()) return;
      throw InputError(fmt::format(
          "{} {} is on {}, but output 0 is on {}. Move them to one device with Array::to", role, i,
          array.device().name(), arrays[0].device().name()));
    };
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (const auto* array = std::get_if<Array>(&inputs[i])) check(*array, "input", i);
    }
    for (std::size_t v = 0; v < output_count; ++v) {
      const Array& output = arrays[v];
      check(output, "output", v);
      const auto refuse = [&](std::string_view problem) {
        throw InputError(fmt::format("output {} {}. Give it memory of its own", v, problem));
      };
      if (output.is_read_only()) refuse("is read-only");
      if (output.size() != 0 && runtime::overlaps_itself(layout_of(output))) {
        refuse("has elements that overlap, as those of a broadcast view do");
      }
      for (std::size_t other = 0; other < v; ++other) {
        if (overlap(output, arrays[other])) refuse(fmt::format("overlaps output {}", other));
      }
    }
  }

  void set_axes(Sizes sizes, const ViewReduction* reduction) {
    shape = std::move(sizes);
    const auto rank = static_cast<int>(shape.size());
    for (const std::int64_t size : shape) {
      axes.push_back({size, reduction != nullptr && reduction->axes.empty()});
    }
    for (const int axis : reduction != nullptr ? reduction->axes : std::vector<int>()) {
      if (axis < -rank || axis >= rank || std::exchange(axes[(axis + rank) % rank].reduced, true)) {
        throw InputError(
            fmt::format("cannot reduce inputs of shape {} over the axes [{}]. Name "
                        "each at most once, from {} to {}",
                        text(shape), fmt::join(reduction->axes, ", "), -rank, rank - 1));
      }
    }
    Sizes dropped;
    Sizes kept;
    for (const ops::ViewLoop& axis : axes) {
      kept.push_back(axis.reduced ? 1 : axis.size);
      if (!axis.reduced) dropped.push_back(axis.size);
    }
    for (std::size_t v = 0; v < output_count; ++v) {
      const Array& output = arrays[v];
      if (output.shape() != dropped && output.shape() != kept) {
        throw InputError(fmt::format("output {} must have the shape {}{}, but has {}", v,
                                     text(dropped), kept == dropped ? "" : " or " + text(kept),
                                     text(output.shape())));
      }
      auto stride = output.strides().begin();
      for (ops::ViewLoop& axis : axes) {
        axis.strides.push_back(axis.reduced ? 0 : *stride);
        if (!axis.reduced || output.shape() == kept) ++stride;
      }
      formula.views.push_back({.type = output.type(), .conjugated = output.is_conjugated()});
    }
  }

  Expr add_scalar(DType type, const Argument& value) {
    scalars.push_back(value);
    return formula.scalars.emplace_back(ops::scalar_variable(formula.scalars.size(), type));
  }

  Expr element_of(std::size_t v, bool conjugated) {
    formula.views[v].read = true;
    const Expr stored = ops::element_variable(v, arrays[v].type());
    return conjugated ? conj(stored) : stored;
  }

  Expr add_input(const std::vector<Operand>& inputs, std::size_t i) {
    if (const auto* integer = std::get_if<std::int64_t>(&inputs[i]))
      return add_scalar(i64, *integer);
    if (const auto* number = std::get_if<double>(&inputs[i])) {
      const auto is_wide = [](const Operand& operand) {
        const auto* array = std::get_if<Array>(&operand);
        return array != nullptr && array->type().part() == f64;
      };
      const bool wide =
          std::ranges::any_of(inputs, is_wide) || std::ranges::any_of(arrays, is_wide);
      return add_scalar(wide ? f64 : f32, *number);
    }
    const Array input = std::get<Array>(inputs[i]).broadcast(shape);
    const bool reduces = std::ranges::any_of(
        axes, [](const ops::ViewLoop& axis) { return axis.reduced && axis.size != 1; });
    for (std::size_t v = 0; v < arrays.size(); ++v) {
      const bool output = v < output_count;
      if (output && !overlap(input, arrays[v])) continue;
      if (is_view(v, input) && !(output && reduces)) return element_of(v, input.is_conjugated());
      if (!output) continue;
      throw InputError(fmt::format(
          "input {} overlaps output {}, so it could be overwritten before it is read. {}", i, v,
          reduces ? "Copy it first, or set accumulate"
                  : "Copy it first; only the very same view may be both"));
    }
    for (std::size_t d = 0; d < axes.size(); ++d) axes[d].strides.push_back(input.strides()[d]);
    arrays.push_back(input);
    formula.views.push_back({.type = input.type()});
    return element_of(arrays.size() - 1, input.is_conjugated());
  }

  // Whether an array of the common shape has just the elements of view `v`, in its order.
  bool is_view(std::size_t v, const Array& array) const {
    for (std::size_t d = 0; d < axes.size(); ++d) {
      if (axes[d].size > 1 && axes[d].strides[v] != array.strides()[d]) return false;
    }
    return array.data() == arrays[v].data() && array.type() == arrays[v].type();
  }

  void add_reduction(const ViewReduction& reduction) {
    const auto* given = std::get_if<Reducer>(&reduction.reducer);
    const Reducer& reducer = formula.reducer.emplace(
        given != nullptr
            ? *given
            : ops::known_reducer(std::get<1>(reduction.reducer),
                                 accumulator_type(formula.values[0], arrays[0].type())));
    const Tuple& identity = reducer.combiner()->identity;
    if (identity.size() != output_count) {
      throw InputError(
          fmt::format("the reducer combines {} values for {} outputs. Give one for each",
                      identity.size(), output_count));
    }
    if (!reduction.initial.empty() &&
        (reduction.accumulate || reduction.initial.size() != output_count)) {
      throw InputError("give either one initial value for each output, or accumulate");
    }
    for (std::size_t v = 0; v < output_count; ++v) {
      const DType type = identity[v]->type;
      formula.values[v] = cast(type, formula.values[v]);
      if (reduction.accumulate) {
        formula.initial.push_back(cast(type, element_of(v, arrays[v].is_conjugated())));
      } else if (!reduction.initial.empty()) {
        formula.initial.push_back(as_scalars(cast(type, reduction.initial[v])));
      }
    }
  }

  // So that another initial value needs no other kernel.
  Expr as_scalars(const Expr& value) {
    if (value->type.is_complex()) {
      const Expr first = as_scalars(real(value));
      return make_complex(first, as_scalars(imag(value)));
    }
    Expr e = arith::simplify(value);
    if (e->op != ir::Op::constant) return e;
    return add_scalar(e->type, e->type.is_float() ? Argument(e->real) : Argument(e->integer));
  }

  void arrange() {
    const bool ordered =
        formula.reducer && formula.reducer->combiner()->symmetry == Symmetry::ordered;
    ops::ViewLoops nest(arrays, output_count, std::move(axes), ordered);
    formula.sizes = fixed_sizes(nest);
    formula.rank = std::ranges::count(nest.loops, false, &ops::ViewLoop::reduced);
    for (std::size_t v = 0; v < arrays.size(); ++v) {
      const Array& array = looped.emplace_back(std::move(nest.views[v].array));
      formula.views[v].axes = std::move(nest.views[v].axes);
      formula.views[v].unit_stride = !array.shape().empty() && array.strides().back() == 1;
    }
    for (std::size_t v = 0; v < looped.size(); ++v) {
      if (formula.views[v].read) arguments.emplace_back(looped[v]);
    }
    arguments.insert(arguments.end(), scalars.begin(), scalars.end());
    for (std::size_t i = 0; i < nest.loops.size(); ++i) {
      if (formula.needs_size(i)) arguments.emplace_back(nest.loops[i].size);
    }
    arguments.insert(arguments.end(), looped.begin(), looped.begin() + output_count);
  }

  std::vector<Array> arrays;  // The outputs, and then each distinct input.
  std::size_t output_count;
  Sizes shape;
  std::vector<ops::ViewLoop> axes;
  std::vector<Argument> scalars;

  ops::ViewFormula formula;
  std::vector<Array> looped;  // As the kernel takes `arrays`.
  std::vector<Argument> arguments;
};

Traversal::Traversal(const Views& outputs, const std::vector<Operand>& inputs,
                     const ElementFunction& function)
    : state_(std::make_shared<const State>(outputs, inputs, function, nullptr)) {}

Traversal::Traversal(const Views& outputs, const std::vector<Operand>& inputs,
                     const ElementFunction& function, const ViewReduction& reduction)
    : state_(std::make_shared<const State>(outputs, inputs, function, &reduction)) {}

void Traversal::run(const RunOptions& options) const {
  if (state_->arrays[0].size() != 0) kernel().run(state_->arguments, options);
}

Kernel Traversal::kernel() const {
  return ops::kernel_for(state_->formula, state_->arrays[0].device());
}

Operator Traversal::schedule(const Target& target) const {
  return state_->formula.schedule(target);
}

std::vector<Argument> Traversal::arguments() const { return state_->arguments; }

}  // namespace warpfold
