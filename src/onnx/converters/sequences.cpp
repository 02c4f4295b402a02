// Sequences and branches that are resolved while importing, as exporters write them for lists of
// tensors and for tests of sizes.
#include <fmt/format.h>

#include "onnx/converters.h"

namespace warpfold::graph::onnx {
namespace {

constexpr std::int64_t longest_sequence = 4096;

Values branch(const Call& c) {
  const char* taken = c.integer(0) != 0 ? "then_branch" : "else_branch";
  return c.context.convert(*c.need<std::shared_ptr<Graph>>(taken));
}

Values split_to_sequence(const Call& c) {
  const Tensor x = c[0];
  const int axis = c.axis(0, x.rank());
  const Expr& size = x.shape()[axis];
  Shape lengths = c.has(1) ? c.formulas(1) : Shape{1};
  if (!c.has(1) || c[1].rank() == 0) {
    const Expr each = lengths[0];
    c.sizes.require(each > 0, "the length of its parts must be positive");
    const std::int64_t count = c.sizes.constant(ceil_div(size, each));
    expect(count <= longest_sequence, fmt::format("{} parts are too many", count));
    lengths.assign(count, each);
    if (count > 0) lengths.back() = size - each * (count - 1);
  }
  Tensors parts = c.split(x, axis, lengths);
  if (!c.has(1) && !c.flag("keepdims", true)) {
    for (Tensor& each : parts) each = c.reshape(each, without(each.shape(), axis));
  }
  return {Value(parts)};
}

Tensor sequence_at(const Call& c) {
  const Tensors& items = c.sequence(0);
  const std::int64_t at = c.integer(1);
  const std::int64_t count = std::ssize(items);
  expect(at >= -count && at < count, fmt::format("there is no item {} among {}", at, count));
  return items[at < 0 ? at + count : at];
}

Tensor sequence_length(const Call& c) {
  return c.compute({}, [&](const Index&) { return c.sequence(0).size(); });
}

Tensor concat_from_sequence(const Call& c) {
  Tensors parts = c.sequence(0);
  expect(!parts.empty(), "its sequence is empty");
  const int rank = parts[0].rank();
  const bool stacks = c.flag("new_axis");
  const int axis = position(c.need<std::int64_t>("axis"), stacks ? rank + 1 : rank);
  for (Tensor& x : parts) {
    expect(x.rank() == rank, "its items differ in their numbers of axes");
    if (stacks) x = c.reshape(x, inserted(x.shape(), axis, 1));
  }
  return c.concat(parts, axis);
}

Converters converters() {
  return {
      {"ConcatFromSequence", {11}, 1, "axis new_axis", concat_from_sequence},
      {"If", {1}, 1, "else_branch then_branch", branch},
      {"SequenceAt", {11}, 2, "", sequence_at},
      {"SequenceConstruct", {11}, many, "", +[](const Call& c) { return Values{Value(c.all())}; }},
      {"SequenceLength", {11}, 1, "", sequence_length},
      {"SplitToSequence", {11}, 2, "axis keepdims", split_to_sequence},
  };
}

const Family family(converters);

}  // namespace
}  // namespace warpfold::graph::onnx
