// Sequences and optionals. Neither exists when the model runs: a sequence is a list of tensors, or
// one tensor of all its items, and an optional is its value or an undefined tensor.
#include "onnx/converters.h"
#include "onnx/converters/control/control.h"

namespace warpfold::graph::onnx {
namespace {

constexpr std::int64_t longest_sequence = 4096;

void expect_whole(const LongSequence& sequence) {
  if (!sequence.needs_earlier) return;
  *sequence.needs_earlier = true;
  throw InputError("it needs the items that a sequence had before this iteration");
}

/// Items that a loop has joined cannot be told apart, so the import restarts with it written out.
[[noreturn]] void ask_for_items(const Call& c, const LongSequence& sequence) {
  c.context.loops_to_unroll.insert(sequence.joined_by);
  throw InputError("it needs the items of a sequence that a loop made of different lengths");
}

Values split_to_sequence(const Call& c) {
  const Tensor x = c[0];
  const int axis = c.axis(0, x.rank());
  const Expr& size = x.shape()[axis];
  Shape lengths = c.has(1) ? c.formulas(1) : Shape{1};
  // The specification ignores keepdims beside a length. But PyTorch writes unbind with a length of
  // 1, and ONNX Runtime reads it so.
  const bool is_even = !c.has(1) || c[1].rank() == 0;
  const bool keeps = !is_even || lengths[0].constant() != 1 || c.flag("keepdims", true);
  if (is_even) {
    const Expr each = lengths[0];
    c.sizes.require(each > 0, "the length of its parts must be positive");
    if (each.constant() == 1 && !size.constant()) {
      const Tensor items = keeps ? c.reshape(x, inserted(x.shape(), axis + 1, 1)) : x;
      return {LongSequence{c.move_axis(items, axis, 0)}};
    }
    const std::int64_t count = c.sizes.constant(ceil_div(size, each));
    expect(count <= longest_sequence, "{} parts are too many", count);
    lengths.assign(count, each);
    if (count > 0) lengths.back() = size - each * (count - 1);
  }
  Tensors parts = c.split(x, axis, lengths);
  if (!keeps) {
    for (Tensor& each : parts) each = c.reshape(each, without(each.shape(), axis));
  }
  return {Value(parts)};
}

/// Input `input` as a position from 0 to `count - 1 + past`.
std::int64_t position_in(const Call& c, std::size_t input, std::int64_t count, std::int64_t past) {
  const std::int64_t at = c.integer(input);
  expect(at >= -count && at < count + past, "there is no item {} among {}", at, count);
  return at < 0 ? at + count : at;
}

/// The same where only a run knows the count.
Expr position_in(const Call& c, std::size_t input, const Tensor& items, std::int64_t past) {
  const Expr& count = items.shape()[0];
  const Expr at = c.has(input) ? c.host.evaluate(cast(i64, c.scalar(input))) : -1;
  c.sizes.require(at >= -count && at < count + past, "its sequence has no such item");
  return c.sizes.simplify(select(at < 0, at + count, at));
}

Tensor sequence_at(const Call& c) {
  const Expr at = cast(i64, c.scalar(1));
  const auto* list = std::get_if<Tensors>(&c.value(0));
  if (list != nullptr && !c.sizes.depends_on_data(c.host.evaluate(at))) {
    return list->at(position_in(c, 1, std::ssize(*list), 0));
  }
  const Tensor items = all_items(c, as_long(c.value(0)));
  return c.compute(part(items.shape(), 1), [&](const Index& i) {
    return items(inserted(i, 0, from_end(at, items.shape()[0])));
  });
}

Tensor sequence_length(const Call& c) {
  const LongSequence sequence = as_long(c.value(0));
  expect_whole(sequence);
  const Expr count =
      sequence.stacked.definition() ? stack(c, sequence).shape()[0] : sequence.tail.size();
  return c.filled({}, cast(i64, count));
}

Values sequence_insert(const Call& c) {
  if (const auto* list = std::get_if<Tensors>(&c.value(0))) {
    Tensors items = *list;
    const std::int64_t count = std::ssize(items);
    items.insert(items.begin() + (c.has(2) ? position_in(c, 2, count, 1) : count), c[1]);
    return {Value(items)};
  }
  LongSequence sequence = as_long(c.value(0));
  if (!c.has(2)) {
    sequence.tail.push_back(c[1]);
    return {sequence};
  }
  const Tensor items = all_items(c, sequence);
  const Tensor item = c.like(1, items, part(items.shape(), 1));
  const Expr at = position_in(c, 2, items, 1);
  const Body element = [&](const Index& i) {
    return select(i[0] < at, items(i),
                  select(i[0] > at, items(replaced(i, 0, i[0] - 1)), item(part(i, 1))));
  };
  return {LongSequence{c.compute(replaced(items.shape(), 0, items.shape()[0] + 1), element)}};
}

Values sequence_erase(const Call& c) {
  if (const auto* list = std::get_if<Tensors>(&c.value(0))) {
    Tensors items = *list;
    expect(!items.empty(), "its sequence is empty");
    items.erase(c.has(1) ? items.begin() + position_in(c, 1, std::ssize(items), 0)
                         : items.end() - 1);
    return {Value(items)};
  }
  const Tensor items = all_items(c, as_long(c.value(0)));
  const Expr at = position_in(c, 1, items, 0);
  const Body element = [&](const Index& i) {
    return items(replaced(i, 0, select(i[0] < at, i[0], i[0] + 1)));
  };
  return {LongSequence{c.compute(replaced(items.shape(), 0, items.shape()[0] - 1), element)}};
}

Tensor concat_from_sequence(const Call& c) {
  const LongSequence sequence = as_long(c.value(0));
  expect_whole(sequence);
  const bool stacks = c.flag("new_axis");
  const auto axis_among = [&](int rank) {
    return position(c.need<std::int64_t>("axis"), stacks ? rank + 1 : rank);
  };
  Tensors parts = sequence.tail;
  if (const Tensor& rows = sequence.stacked; sequence.joined_axis) {
    const int axis = *sequence.joined_axis;
    if (stacks || axis != axis_among(rows.rank())) ask_for_items(c, sequence);
    parts.insert(parts.begin(), c.move_axis(rows, 0, axis));
    return c.concat(parts, axis);
  }
  if (sequence.stacked.definition()) {
    const int axis = axis_among(sequence.stacked.rank() - 1);
    Tensor items = c.move_axis(stacks ? stack(c, sequence) : sequence.stacked, 0, axis);
    if (stacks) return items;
    const Shape& shape = items.shape();
    parts.insert(parts.begin(), c.reshape(items, replaced(without(shape, axis), axis,
                                                          shape[axis] * shape[axis + 1])));
    return c.concat(parts, axis);
  }
  expect(!parts.empty(), "its sequence is empty");
  const int rank = parts[0].rank();
  const int axis = axis_among(rank);
  for (Tensor& x : parts) {
    expect(x.rank() == rank, "its items differ in their numbers of axes");
    if (stacks) x = c.reshape(x, inserted(x.shape(), axis, 1));
  }
  return c.concat(parts, axis);
}

bool has_element(const Call& c) {
  return c.has(0) && (is_sequence(c.value(0)) || std::get<Tensor>(c.value(0)).definition());
}

Values make_optional(const Call& c) { return {c.has(0) ? c.value(0) : Value()}; }
Tensor optional_has_element(const Call& c) { return c.filled({}, has_element(c)); }

Values optional_get_element(const Call& c) {
  expect(has_element(c), "its optional is empty");
  return {c.value(0)};
}

const Family family({
    {"ConcatFromSequence", {11}, 1, "axis new_axis", concat_from_sequence},
    {"Optional", {15}, 1, "type", make_optional},
    {"OptionalGetElement", {15}, 1, "", optional_get_element},
    {"OptionalHasElement", {15}, 1, "", optional_has_element},
    {"SequenceAt", {11}, 2, "", sequence_at},
    {"SequenceConstruct", {11}, many, "", +[](const Call& c) { return Values{Value(c.all())}; }},
    {"SequenceEmpty", {11}, 0, "dtype", +[](const Call&) { return Values{Value(Tensors())}; }},
    {"SequenceErase", {11}, 2, "", sequence_erase},
    {"SequenceInsert", {11}, 3, "", sequence_insert},
    {"SequenceLength", {11}, 1, "", sequence_length},
    {"SplitToSequence", {11}, 2, "axis keepdims", split_to_sequence},
});

}  // namespace

bool is_sequence(const Value& value) { return !std::holds_alternative<Tensor>(value); }

LongSequence as_long(const Value& value) {
  expect(is_sequence(value), "it needs a sequence, but is given a tensor");
  const auto* list = std::get_if<Tensors>(&value);
  return list != nullptr ? LongSequence{.tail = *list} : std::get<LongSequence>(value);
}

Tensor stack(const Call& c, const LongSequence& sequence) {
  if (sequence.joined_axis) ask_for_items(c, sequence);
  Tensors parts;
  if (sequence.stacked.definition()) parts.push_back(sequence.stacked);
  for (const Tensor& x : sequence.tail) parts.push_back(c.reshape(x, inserted(x.shape(), 0, 1)));
  return parts.empty() ? Tensor() : c.concat(parts, 0);
}

Tensor all_items(const Call& c, const LongSequence& sequence) {
  expect_whole(sequence);
  Tensor items = stack(c, sequence);
  expect(items.definition() != nullptr, "it reads a sequence that starts empty");
  return items;
}

}  // namespace warpfold::graph::onnx
