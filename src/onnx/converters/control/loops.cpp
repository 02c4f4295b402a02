// Loop, Scan and SequenceMap. A body is first converted as if each value kept its shape, and each
// sequence only gained items. It is converted again whenever that turns out to be wrong.
#include <algorithm>
#include <span>

#include "graph/on_exit.h"
#include "onnx/converters.h"
#include "onnx/converters/control/control.h"

namespace warpfold::graph::onnx {
namespace {

constexpr std::int64_t most_unrolled = 256;
// Exporters write this much or more for a loop with no limit.
constexpr std::int64_t endless = std::int64_t{1} << 62;

struct Turn {
  Values carried;
  Tensors outputs;
  Expr go_on = true;
};
using LoopBody = std::function<Turn(const Expr& iteration, const Values& carried)>;

const Graph& body_of(const Call& c) { return *c.need<std::shared_ptr<Graph>>("body"); }

Tensor tensor_in(const Value& value) {
  const auto* tensor = std::get_if<Tensor>(&value);
  expect(tensor != nullptr && tensor->definition(), "its body must give a tensor here");
  return *tensor;
}

// Makes a loop of the builder, whose state is only tensors.
class LoopImporter {
 public:
  LoopImporter(const Call& c, Values initial, LoopBody body, LoopOptions options)
      : c_(c),
        initial_(std::move(initial)),
        body_(std::move(body)),
        options_(std::move(options)),
        forms_(initial_.size()) {}

  Values run() {
    return until_settled(c_, [&] { return attempt(); });
  }

 private:
  // For a sequence, in the order in which they are tried.
  enum class Form : std::uint8_t {
    appended,  // The body sees only the items that it adds, which are outputs of the loop.
    listed,    // Each item is a tensor of the state.
    stacked,
  };
  // What the loop collects of an appended sequence.
  struct Added {
    bool any = false;
    std::optional<int> joined_axis;
  };

  void widen_form(std::size_t i) {
    const auto* list = std::get_if<Tensors>(&initial_[i]);
    const bool lists = forms_[i] == Form::appended && list != nullptr && !list->empty();
    forms_[i] = lists ? Form::listed : Form::stacked;
    options_.varying_axes.clear();
  }

  Tensors flatten(const Values& values) const {
    Tensors state;
    for (std::size_t i = 0; i < initial_.size(); ++i) {
      if (!is_sequence(initial_[i])) {
        if (std::get<Tensor>(initial_[i]).definition()) state.push_back(tensor_in(values[i]));
      } else if (forms_[i] == Form::listed) {
        for (const Tensor& item : std::get<Tensors>(values[i])) state.push_back(item);
      } else if (forms_[i] == Form::stacked) {
        state.push_back(all_items(c_, as_long(values[i])));
      }
    }
    return state;
  }

  // An appended sequence is left as it was at first.
  Values unflatten(const Tensors& state) const {
    for (const Tensor& tensor : state) c_.sizes.add_computed(tensor.shape());
    Values values = initial_;
    auto next = state.begin();
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (auto* tensor = std::get_if<Tensor>(&values[i])) {
        if (tensor->definition()) *tensor = *next++;
      } else if (forms_[i] == Form::listed) {
        for (Tensor& item : std::get<Tensors>(values[i])) item = *next++;
      } else if (forms_[i] == Form::stacked) {
        values[i] = LongSequence{*next++};
      }
    }
    return values;
  }

  bool keeps_form(std::size_t i, const Value& given, const Value& next) const {
    expect(is_sequence(given) == is_sequence(next), "it carries a sequence in place of a tensor");
    if (!is_sequence(given)) {
      expect(!std::get<Tensor>(given).definition() == !std::get<Tensor>(next).definition(),
             "an optional that it carries is empty in only some iterations");
      return true;
    }
    if (forms_[i] == Form::appended)
      return as_long(next).needs_earlier == as_long(given).needs_earlier;
    const auto* list = std::get_if<Tensors>(&next);
    return forms_[i] == Form::stacked ||
           (list != nullptr && list->size() == std::get<Tensors>(given).size());
  }

  Turn take_turn(const Var& iteration, const Tensors& state) {
    const bool is_bounded = options_.count.defined() && !c_.sizes.proves(options_.count <= 0);
    c_.sizes.add_computed(iteration, is_bounded ? options_.count - 1 : endless);
    Values given = unflatten(state);
    const auto is_appended = [&](std::size_t i) {
      return is_sequence(initial_[i]) && forms_[i] == Form::appended;
    };
    for (std::size_t i = 0; i < given.size(); ++i) {
      if (is_appended(i)) given[i] = LongSequence{.needs_earlier = std::make_shared<bool>()};
    }
    Turn turn;
    try {
      c_.context.iterations.push_back(iteration);
      const OnExit leave([&] { c_.context.iterations.pop_back(); });
      turn = body_(iteration, given);
    } catch (const InputError&) {
      for (std::size_t i = 0; i < given.size(); ++i) {
        if (!is_appended(i) || !*as_long(given[i]).needs_earlier) continue;
        widen_form(i);
        throw Again();
      }
      throw;
    }
    bool changed = false;
    for (std::size_t i = 0; i < given.size(); ++i) {
      if (keeps_form(i, given[i], turn.carried[i])) continue;
      widen_form(i);
      changed = true;
    }
    if (changed) throw Again();
    return turn;
  }

  void note_varying_axes(const Tensors& state, const Tensors& next) {
    bool changed = false;
    options_.varying_axes.resize(state.size());
    for (std::size_t i = 0; i < state.size(); ++i) {
      std::vector<int>& axes = options_.varying_axes[i];
      for (int d = 0; d < state[i].rank() && next[i].rank() == state[i].rank(); ++d) {
        if (std::ranges::count(axes, d) > 0 ||
            c_.sizes.proves(next[i].shape()[d] == state[i].shape()[d])) {
          continue;
        }
        axes.push_back(d);
        changed = true;
      }
    }
    if (changed) throw Again();
  }

  // Items that differ between iterations along one axis are joined along it, with that axis first.
  Tensor rows_of(const LongSequence& sequence, std::optional<int>& joined_axis) const {
    for (const Tensor& item : sequence.tail) {
      for (int d = 0; d < item.rank() && !joined_axis; ++d) {
        if (!is_older(item.shape()[d], start_)) joined_axis = d;
      }
    }
    if (sequence.joined_axis) joined_axis = sequence.joined_axis;
    if (!joined_axis) return stack(c_, sequence);
    const int axis = *joined_axis;
    Tensors parts;
    if (const Tensor& rows = sequence.stacked; sequence.joined_axis) {
      parts.push_back(rows);
    } else if (rows.definition()) {
      const Tensor moved = c_.move_axis(rows, position(axis + 1, rows.rank()), 1);
      const Shape& shape = moved.shape();
      parts.push_back(c_.reshape(moved, inserted(part(shape, 2), 0, shape[0] * shape[1])));
    }
    for (const Tensor& item : sequence.tail) {
      parts.push_back(c_.move_axis(item, position(axis, item.rank()), 0));
    }
    return parts.empty() ? Tensor() : c_.concat(parts, 0);
  }

  Iteration iterate(const Var& iteration, const Tensors& state, std::vector<Added>& added) {
    const Turn turn = take_turn(iteration, state);
    Iteration one{flatten(turn.carried), {}, turn.go_on};
    note_varying_axes(state, one.state);
    for (std::size_t i = 0; i < state.size(); ++i) {
      Shape shape = one.state[i].shape();
      for (int d = 0; d < state[i].rank() && std::ssize(shape) == state[i].rank(); ++d) {
        if (std::ranges::count(options_.varying_axes[i], d) == 0) shape[d] = state[i].shape()[d];
      }
      one.state[i] = c_.conform(one.state[i], shape);
    }
    for (const Tensor& x : turn.outputs) one.outputs.push_back(stack(c_, {.tail = {x}}));
    for (std::size_t i = 0; i < initial_.size(); ++i) {
      if (!is_sequence(initial_[i]) || forms_[i] != Form::appended) continue;
      const Tensor rows = rows_of(as_long(turn.carried[i]), added[i].joined_axis);
      added[i].any = rows.definition() != nullptr;
      if (!added[i].any) continue;
      const auto is_fixed = [&](const Expr& size) { return is_older(size, start_); };
      expect(std::ranges::all_of(part(rows.shape(), 1), is_fixed),
             "the items that it adds to a sequence differ along more than one axis");
      one.outputs.push_back(rows);
    }
    return one;
  }

  Values attempt() {
    const Tensors first = flatten(initial_);
    std::vector<Added> added(initial_.size());
    start_ = Var("start");
    const auto body = [&](const Var& iteration, const Tensors& state) {
      Iteration one;
      in_body(c_, [&] { one = iterate(iteration, state, added); });
      return one;
    };
    const Steps all = c_.builder.loop(first, body, LoopOptions(options_));
    for (const Tensor& output : all.outputs) c_.sizes.add_computed(output.shape());

    Values results = unflatten(all.state);
    const auto collected = all.outputs.end() - std::ranges::count(added, true, &Added::any);
    auto next = collected;
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (!added[i].any) continue;
      const LongSequence before = as_long(initial_[i]);
      std::optional<int> axis = added[i].joined_axis;
      expect(!before.joined_axis || before.joined_axis == axis,
             "it adds items to a sequence whose others differ along an axis");
      const Tensor earlier = axis ? rows_of(before, axis) : stack(c_, before);
      const Tensor& rows = *next++;
      results[i] =
          LongSequence{.stacked = earlier.definition() ? c_.concat({earlier, rows}, 0) : rows,
                       .needs_earlier = before.needs_earlier,
                       .joined_axis = axis,
                       .joined_by = &c_.node};
    }
    results.insert(results.end(), all.outputs.begin(), collected);
    return results;
  }

  const Call& c_;
  const Values initial_;
  const LoopBody body_;
  LoopOptions options_;
  std::vector<Form> forms_;
  Var start_;  // Older than all the loop's own sizes.
};

// What a loop with no iteration gives for an output. Only the file can tell its type.
Tensor no_rows(const Call& c, const Declaration& output) {
  Shape shape{0};
  for (const Dimension& axis : output.shape.value_or(std::vector<Dimension>())) {
    shape.push_back(std::max<std::int64_t>(axis.size, 0));
  }
  return c.filled(shape, number(element_type(output.type), 0));
}

// Writes out each iteration that the example inputs lead to.
Values unroll(const Call& c, Values carried, const LoopBody& body, const LoopOptions& given) {
  const std::int64_t count =
      given.count.defined() ? c.host.constant(given.count)->integer : endless;
  std::vector<Tensors> outputs;
  Expr goes_on = given.condition;
  for (std::int64_t i = 0; i < count && ir::is_true(c.host.constant(goes_on)); ++i) {
    expect(++c.context.unrolled <= most_unrolled, "it has too many iterations to write out");
    const Turn turn = body(i, carried);
    carried = turn.carried;
    goes_on = turn.go_on;
    outputs.resize(turn.outputs.size());
    for (std::size_t k = 0; k < outputs.size(); ++k) outputs[k].push_back(turn.outputs[k]);
  }
  for (const Tensors& items : outputs) carried.emplace_back(stack(c, {.tail = items}));
  const std::vector<Declaration>& declared = body_of(c).declared_outputs;
  const std::size_t first = c.node.op == "Loop" ? 1 : 0;
  while (first + carried.size() < declared.size()) {
    carried.emplace_back(no_rows(c, declared[first + carried.size()]));
  }
  return carried;
}

// The last values, and then the outputs, stacked. The count and the condition may read tensors.
Values repeat(const Call& c, const Values& initial, const LoopBody& body,
              const LoopOptions& given) {
  const auto at_run_time = [&] {
    expect(!c.context.loops_to_unroll.contains(&c.node),
           "it makes a sequence of items of different lengths, which can only be concatenated");
    LoopOptions options{.condition = c.host.condition(given.condition)};
    if (given.count.defined()) options.count = c.host.evaluate(given.count);
    if (given.count.defined() && options.count.constant() >= endless) options.count = {};
    return LoopImporter(c, initial, body, options).run();
  };
  return with_fallback(c, at_run_time, [&] { return unroll(c, initial, body, given); });
}

// The body's outputs from `first` on are the carried values, and then that iteration's own.
Turn turn_of(const Values& given, std::size_t first, std::size_t carried) {
  expect(given.size() >= first + carried, "its body has too few outputs");
  const auto values = std::span(given).subspan(first, carried);
  Turn turn{{values.begin(), values.end()}};
  for (const Value& output : std::span(given).subspan(first + carried)) {
    turn.outputs.push_back(tensor_in(output));
  }
  return turn;
}

Values loop(const Call& c) {
  Values initial;
  for (std::size_t i = 2; i < c.node.inputs.size(); ++i) initial.push_back(c.value(i));
  LoopOptions options;
  if (c.has(0)) options.count = cast(i64, c.scalar(0));
  if (c.has(1)) options.condition = cast(boolean, c.scalar(1));
  // A body may declare the iteration's number and the condition as lists of one.
  const auto scalar_input = [&](std::size_t i, const Expr& value) {
    const std::vector<Input>& ports = body_of(c).inputs;
    const bool is_list = i < ports.size() && ports[i].shape && ports[i].shape->size() == 1;
    return c.filled(is_list ? Shape{1} : Shape(), value);
  };
  const auto body = [&](const Expr& iteration, const Values& carried) {
    Values inputs{scalar_input(0, iteration), scalar_input(1, true)};
    inputs.insert(inputs.end(), carried.begin(), carried.end());
    const Values given = convert_graph(c, "body", inputs);
    Turn turn = turn_of(given, 1, carried.size());
    const Tensor condition = tensor_in(given[0]);
    c.sizes.require(element_count(condition.shape()) == 1, "its condition must have one element");
    turn.go_on = c.host.condition(cast(boolean, condition(Index(condition.rank(), 0))));
    return turn;
  };
  return repeat(c, initial, body, options);
}

// Element `at` along an axis, without that axis.
Tensor slice_at(const Call& c, const Tensor& x, int axis, const Expr& at) {
  return c.compute(without(x.shape(), axis),
                   [&](const Index& i) { return x(inserted(i, axis, at)); });
}

// A list attribute's item, or 0.
std::int64_t setting(const Call& c, std::string_view name, std::size_t i) {
  const Integers values = c.find<Integers>(name).value_or(Integers(i + 1));
  expect(i < values.size(), "its {} are too few", name);
  return values[i];
}

Values scan(const Call& c) {
  const auto count = c.need<std::int64_t>("num_scan_inputs");
  expect(count > 0 && count <= std::ssize(c.node.inputs),
         "it scans more inputs than it has, or none");
  const std::size_t carried = c.node.inputs.size() - count;
  Values initial;
  for (std::size_t i = 0; i < carried; ++i) initial.emplace_back(c[i]);
  const auto axis_of = [&](std::size_t i) {
    return position(setting(c, "scan_input_axes", i), c[carried + i].rank());
  };
  const Expr length = c[carried].shape()[axis_of(0)];
  for (std::int64_t i = 1; i < count; ++i) {
    c.sizes.require(c[carried + i].shape()[axis_of(i)] == length, "its inputs differ in length");
  }
  const auto body = [&](const Expr& step, Values inputs) {
    for (std::int64_t i = 0; i < count; ++i) {
      const Expr at = setting(c, "scan_input_directions", i) != 0 ? length - 1 - step : step;
      inputs.emplace_back(slice_at(c, c[carried + i], axis_of(i), at));
    }
    return turn_of(convert_graph(c, "body", inputs), 0, carried);
  };
  Values results = repeat(c, initial, body, {.count = length});
  for (std::size_t i = 0; carried + i < results.size(); ++i) {
    auto& y = std::get<Tensor>(results[carried + i]);
    y = c.conform(y, replaced(y.shape(), 0, length));
    if (setting(c, "scan_output_directions", i) != 0) {
      y = c.compute(y.shape(),
                    [&](const Index& at) { return y(replaced(at, 0, length - 1 - at[0])); });
    }
    y = c.move_axis(y, 0, position(setting(c, "scan_output_axes", i), y.rank()));
  }
  return results;
}

// Sequences of a known length are mapped item by item, as their items may differ in shape.
Values sequence_map(const Call& c) {
  expect(is_sequence(c.value(0)), "its first input must be a sequence");
  const auto count_of = [&](const Value& value) -> Expr {
    const auto* list = std::get_if<Tensors>(&value);
    return list != nullptr ? Expr(list->size()) : all_items(c, as_long(value)).shape()[0];
  };
  const Expr count = count_of(c.value(0));
  const auto body = [&](const Expr& at, Values results) {
    Values inputs;
    for (std::size_t i = 0; i < c.node.inputs.size(); ++i) {
      Value& input = inputs.emplace_back(c.value(i));
      if (!is_sequence(input)) continue;
      c.sizes.require(count_of(input) == count, "its sequences differ in length");
      const auto* list = std::get_if<Tensors>(&input);
      input = list != nullptr && at.constant() ? Tensor(list->at(*at.constant()))
                                               : slice_at(c, all_items(c, as_long(input)), 0, at);
    }
    const Tensors items = turn_of(convert_graph(c, "body", inputs), 0, 0).outputs;
    for (std::size_t k = 0; k < items.size(); ++k) {
      auto* list = std::get_if<Tensors>(&results[k]);
      (list != nullptr ? *list : std::get<LongSequence>(results[k]).tail).push_back(items[k]);
    }
    return Turn{results};
  };
  Values results(body_of(c).outputs.size(), Tensors());
  if (!std::holds_alternative<Tensors>(c.value(0)))
    return repeat(c, results, body, {.count = count});
  for (std::int64_t i = 0; i < count.constant(); ++i) results = body(i, results).carried;
  return results;
}

const Family family({
    {"Loop", {1}, many, "body", loop},
    {"Scan",
     {9},
     many,
     "body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes "
     "scan_output_directions",
     scan},
    {"SequenceMap", {17}, many, "body", sequence_map},
});

}  // namespace
}  // namespace warpfold::graph::onnx
