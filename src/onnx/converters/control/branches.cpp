// If, and the recording of bodies, which loops share.
#include <algorithm>

#include "graph/on_exit.h"
#include "onnx/converters.h"
#include "onnx/converters/control/control.h"

namespace warpfold::graph::onnx {
namespace {

// Each attempt at a body repeats those at the bodies inside it.
constexpr int most_attempts = 1024;

void count_attempt(const Call& c) {
  expect(++c.context.attempts <= most_attempts,
         "its loops and branches take too many attempts to import");
}

// One output of an If. A sequence is its items if both sides have as many, and otherwise stacked.
struct Merged {
  bool is_stacked = false;
  Tensor like;  // The stacked items of a side that has any.
};

Tensors flatten(const Call& c, const Values& values, const std::vector<Merged>& forms) {
  Tensors tensors;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto* tensor = std::get_if<Tensor>(&values[i]);
    if (tensor != nullptr && tensor->definition()) tensors.push_back(*tensor);
    if (tensor != nullptr) continue;
    const LongSequence sequence = as_long(values[i]);
    if (i >= forms.size() || !forms[i].is_stacked) {
      tensors.insert(tensors.end(), sequence.tail.begin(), sequence.tail.end());
    } else if (const Tensor items = stack(c, sequence); items.definition()) {
      tensors.push_back(items);
    } else {
      const Tensor& like = forms[i].like;
      tensors.push_back(c.filled(replaced(like.shape(), 0, 0), cast(like.type(), 0)));
    }
  }
  return tensors;
}

// Returns whether the form has changed.
bool merge(const Call& c, const Value& first, const Value& second, const Var& start, Merged& form) {
  expect(is_sequence(first) == is_sequence(second), "only one of its sides gives a sequence");
  if (!is_sequence(first)) {
    expect(!std::get<Tensor>(first).definition() == !std::get<Tensor>(second).definition(),
           "only one of its sides gives an empty optional");
    return false;
  }
  const LongSequence a = as_long(first);
  const LongSequence b = as_long(second);
  if (a.needs_earlier != b.needs_earlier) all_items(c, a.needs_earlier ? a : b);
  const bool are_lists = !a.stacked.definition() && !b.stacked.definition();
  if (form.is_stacked || (are_lists && a.tail.size() == b.tail.size())) return false;
  const LongSequence& some = a.stacked.definition() || !a.tail.empty() ? a : b;
  form = {true,
          stack(c, {some.stacked,
                    {some.tail.begin(), some.tail.begin() + (some.stacked.definition() ? 0 : 1)}})};
  expect(std::ranges::all_of(part(form.like.shape(), 1),
                             [&](const Expr& e) { return is_older(e, start); }),
         "it adds an item to a sequence, whose shape depends on the side's own data");
  return true;
}

Values branch_at_run_time(const Call& c, const Expr& condition) {
  std::vector<Merged> forms;
  return until_settled(c, [&] {
    const Var start("start");
    Values values;
    Tensors given;
    const auto then = [&] {
      in_body(c, [&] { given = flatten(c, values = convert_graph(c, "then_branch"), forms); });
      return given;
    };
    const auto otherwise = [&] {
      in_body(c, [&] {
        const Values other = convert_graph(c, "else_branch");
        expect(other.size() == values.size(), "its sides give different numbers of outputs");
        forms.resize(values.size());
        bool changed = false;
        for (std::size_t i = 0; i < values.size(); ++i) {
          changed |= merge(c, values[i], other[i], start, forms[i]);
        }
        if (changed) throw Again();
        given = flatten(c, other, forms);
      });
      return given;
    };
    const Tensors results = c.builder.branch(condition, then, otherwise);
    for (const Tensor& result : results) c.sizes.add_computed(result.shape());
    forms.resize(values.size());
    auto next = results.begin();
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (auto* tensor = std::get_if<Tensor>(&values[i])) {
        if (tensor->definition()) *tensor = *next++;
        continue;
      }
      LongSequence sequence = as_long(values[i]);
      if (forms[i].is_stacked)
        sequence = {.stacked = *next++, .needs_earlier = sequence.needs_earlier};
      for (Tensor& item : sequence.tail) item = *next++;
      const bool is_list = !forms[i].is_stacked && !sequence.needs_earlier;
      values[i] = is_list ? Value(sequence.tail) : Value(sequence);
    }
    return values;
  });
}

Values branch(const Call& c) {
  const auto take = [&](const Expr& condition) {
    return convert_graph(c, ir::is_true(condition) ? "then_branch" : "else_branch");
  };
  const Expr condition = c.host.condition(cast(boolean, c.scalar(0)));
  if (condition.constant()) return take(condition);
  return with_fallback(
      c, [&] { return branch_at_run_time(c, condition); },
      [&] { return take(c.host.constant(condition)); });
}

const Family family({{"If", {1}, 1, "else_branch then_branch", branch}});

}  // namespace

Values until_settled(const Call& c, const std::function<Values()>& attempt) {
  while (true) {
    try {
      return attempt();
    } catch (const Again&) {
      count_attempt(c);
    }
  }
}

Values with_fallback(const Call& c, const std::function<Values()>& at_run_time,
                     const std::function<Values()>& for_the_examples) {
  try {
    return at_run_time();
  } catch (const InputError& first) {
    try {
      count_attempt(c);
      return for_the_examples();
    } catch (const InputError&) {
      throw first;  // NOLINT(misc-throw-by-value-catch-by-reference, cert-err60-cpp)
    }
  }
}

void in_body(const Call& c, const std::function<void()>& describe) {
  const Sizes outer = c.sizes;
  const OnExit forget([&, known = c.context.non_zeros] { c.context.non_zeros = known; });
  try {
    c.host.in_body(describe);
  } catch (...) {
    c.sizes = outer;
    throw;
  }
  for (const Guard& guard : c.sizes.leave_body(outer)) {
    c.builder.require(guard.condition, guard.message);
  }
}

Values convert_graph(const Call& c, std::string_view attribute, const Values& inputs) {
  const auto graph = c.need<std::shared_ptr<Graph>>(attribute);
  expect(graph->inputs.size() == inputs.size(), "its {} must take {} inputs, not {}", attribute,
         inputs.size(), graph->inputs.size());
  Values outputs = c.context.convert(*graph, inputs);
  c.context.enter(c.node);
  return outputs;
}

bool is_older(const Expr& size, const Var& mark) {
  return !ir::contains(
      size, [&](const Expr& e) { return e->op == ir::Op::variable && e->integer > mark->integer; });
}

}  // namespace warpfold::graph::onnx
