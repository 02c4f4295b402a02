#include "schedules/operators/views/formula.h"

#include <fmt/core.h>

#include <algorithm>
#include <list>
#include <map>
#include <mutex>

#include "ir/program.h"
#include "runtime/fork.h"

namespace warpfold::ops {
namespace {

constexpr std::size_t most_kernels = 256;

Var shared_variable(const std::string& name, DType type) {
  static runtime::ForkSafeMutex mutex;
  static auto* const known = new std::map<std::string, Var>;
  const std::scoped_lock lock(mutex);
  return known->try_emplace(name + type.name(), name, type).first->second;
}

bool same(const Tuple& a, const Tuple& b) { return std::ranges::equal(a, b, ir::equal); }

bool same(const Reducer& first, const Reducer& second) {
  return first.symmetry() == second.symmetry() &&
         first.combiner()->is_same_function(*second.combiner());
}

Reducer bitwise(const Expr& identity, Expr (*operation)(const Expr&, const Expr&)) {
  return {{identity},
          [&](const Tuple& a, const Tuple& b) { return Tuple{operation(a[0], b[0])}; },
          Symmetry::bitwise};
}

std::vector<Reducer> known_reducers(DType type) {
  std::vector<Reducer> reducers;
  if (!type.is_bool()) reducers = {Reducer::sum(type), Reducer::prod(type)};
  if (type.is_complex()) return reducers;
  reducers.insert(reducers.end(), {Reducer::max(type), Reducer::min(type)});
  if (type.is_float()) {
    reducers.insert(reducers.end(), {Reducer::max_number(type), Reducer::min_number(type)});
  } else {
    reducers.insert(reducers.end(), {bitwise(ir::constant(type, -1), operator&),
                                     bitwise(ir::constant(type, 0), operator|),
                                     bitwise(ir::constant(type, 0), operator^)});
  }
  return reducers;
}

// Turns a formula into tensor definitions.
class Definer {
 public:
  explicit Definer(const ViewFormula& formula) : formula_(formula) {
    for (const auto size : formula.sizes) {
      sizes_.push_back(size ? Expr(*size) : Var(fmt::format("n{}", sizes_.size())));
    }
    for (const ViewFormula::View& view : formula.views) {
      Shape shape;
      for (const auto& axis : view.axes) shape.push_back(sizes_[axis.loop]);
      stored_.push_back(placeholder(fmt::format("view{}", stored_.size()), shape, view.type));
    }
    outputs_ = compute("result", Shape(sizes_.begin(), sizes_.begin() + formula.rank),
                       [&](const std::vector<Expr>& index) { return results(index); });
  }

  Operator schedule(const Target& target) const {
    std::vector<Parameter> parameters;
    std::vector<Tensor> unit;
    const auto add = [&](const Parameter& parameter, std::size_t v) {
      parameters.push_back(parameter);
      if (formula_.views[v].unit_stride) unit.push_back(parameter.tensor);
    };
    for (std::size_t v = 0; v < stored_.size(); ++v) {
      if (formula_.views[v].read) add(stored_[v], v);
    }
    parameters.insert(parameters.end(), formula_.scalars.begin(), formula_.scalars.end());
    for (std::size_t i = 0; i < sizes_.size(); ++i) {
      if (formula_.needs_size(i)) parameters.emplace_back(Var(sizes_[i]));
    }
    for (std::size_t v = 0; v < outputs_.size(); ++v) {
      add(formula_.views[v].read ? in_place(outputs_[v], stored_[v]) : outputs_[v], v);
    }
    std::vector<Variant> variants = auto_schedule(parameters, target).variants();
    for (Variant& variant : variants) {
      for (const Tensor& tensor : unit) variant.schedule.assume_unit_stride(tensor);
    }
    return Operator(std::move(variants));
  }

 private:
  Tuple results(std::vector<Expr> index) const {
    std::vector<Var> reduced;
    for (std::size_t i = formula_.rank; i < sizes_.size(); ++i) {
      index.push_back(reduced.emplace_back(reduce_axis(fmt::format("k{}", i), sizes_[i])));
    }
    ir::ExprMap<Expr> elements;
    for (std::size_t v = 0; v < stored_.size(); ++v) {
      std::vector<Expr> own;
      for (const auto [i, backwards] : formula_.views[v].axes) {
        own.push_back(backwards ? sizes_[i] - 1 - index[i] : index[i]);
      }
      elements[element_variable(v, stored_[v].type())] = stored_[v](own);
    }
    Tuple values = ir::substitute_all(formula_.values, elements);
    const Tuple initial = ir::substitute_all(formula_.initial, elements);
    if (!reduced.empty()) {
      values = reduce(*formula_.reducer, values, reduced, initial);
    } else if (formula_.reducer) {
      const ir::Combiner& combine = *formula_.reducer->combiner();
      values = combine(initial.empty() ? combine.identity : initial, values);
    }
    for (std::size_t v = 0; v < values.size(); ++v) {
      const ViewFormula::View& output = formula_.views[v];
      values[v] = cast(output.type, output.conjugated ? conj(values[v]) : values[v]);
    }
    return values;
  }

  const ViewFormula& formula_;
  Shape sizes_;
  std::vector<Tensor> stored_;  // What each view holds before the call.
  std::vector<Tensor> outputs_;
};

}  // namespace

Var element_variable(std::size_t position, DType type) {
  return shared_variable(fmt::format("element{}", position), type);
}

Var scalar_variable(std::size_t position, DType type) {
  return shared_variable(fmt::format("scalar{}", position), type);
}

Reducer known_reducer(const std::function<Expr(const Expr&, const Expr&)>& combine, DType type) {
  if (!combine) throw InputError("a map-reduce needs a reducer");
  const Var a("a", type);
  const Var b("b", type);
  const Tuple result{combine(a, b)};
  for (const Reducer& reducer : known_reducers(type)) {
    const ir::Combiner& known = *reducer.combiner();
    if (same(result, known({a}, {b})) || same(result, known({b}, {a}))) return reducer;
  }
  throw InputError(
      fmt::format("the reducer {} over {} has no known identity. Give a Reducer that states one",
                  result[0].to_string(), type.name()));
}

Operator ViewFormula::schedule(const Target& target) const {
  return Definer(*this).schedule(target);
}

bool ViewFormula::needs_size(std::size_t loop) const {
  return !sizes[loop] && std::ranges::none_of(views, [&](const View& view) {
    return std::ranges::count(view.axes, loop, &LoopedView::Axis::loop) > 0;
  });
}

bool operator==(const ViewFormula& a, const ViewFormula& b) {
  return a.rank == b.rank && a.sizes == b.sizes && a.views == b.views &&
         std::ranges::equal(a.scalars, b.scalars, ir::equal) && same(a.values, b.values) &&
         same(a.initial, b.initial) && a.reducer.has_value() == b.reducer.has_value() &&
         (!a.reducer || same(*a.reducer, *b.reducer));
}

Kernel kernel_for(const ViewFormula& formula, Device device) {
  struct Entry {
    ViewFormula formula;
    Device device;
    Kernel kernel;
  };
  // The last used comes first. It is never destroyed, as at exit a driver may have shut down.
  static auto* const entries = new std::list<Entry>;
  static runtime::ForkSafeMutex mutex;
  const auto find = [&] {
    const auto found = std::ranges::find_if(
        *entries, [&](const Entry& e) { return e.device == device && e.formula == formula; });
    if (found == entries->end()) return false;
    entries->splice(entries->begin(), *entries, found);
    return true;
  };
  std::unique_lock lock(mutex);
  if (find()) return entries->front().kernel;
  lock.unlock();
  const Target target = target_for(device);
  const Kernel kernel = compile(formula.schedule(target), target);
  lock.lock();
  if (!find()) entries->push_front({formula, device, kernel});
  if (entries->size() > most_kernels) entries->pop_back();
  return entries->front().kernel;
}

}  // namespace warpfold::ops
