#include "scheduling/lower/overwrite.h"

#include <fmt/core.h>

#include <algorithm>

#include "arith/simplify.h"
#include "scheduling/lower/placement.h"
#include "scheduling/reads.h"
#include "tensor/recurrence.h"
#include "warpfold/error.h"

namespace warpfold::scheduling {
namespace {

// The values of the root's own loops at which it stores an element of `output`.
AxisMap loops_that_store(const Nest& root, const Node& output, const std::vector<Expr>& indices) {
  const std::vector<Var>& axes = root.node.definition.axes;
  const std::vector<Expr> stored = output.key == root.node.key
                                       ? std::vector<Expr>(axes.begin(), axes.end())
                                       : covering_read(output, root.node)->args;
  AxisMap offsets;
  for (std::size_t d = 0; d < stored.size(); ++d) offsets[stored[d]] = indices[d];
  for (const Var& axis : axes) {
    Expr& offset = offsets.emplace(axis, 0).first->second;
    if (root.is_backwards(axis)) offset = root.extents.at(axis) - 1 - offset;
  }
  return coordinates_of(root.node, std::move(offsets), root.extents);
}

[[noreturn]] void refuse_overwrite(const Tensor& input, const Node& writer, const Expr& axis,
                                   const std::string& reason, const std::string& remedy) {
  refuse("overwrite " + input.name() + " in", writer, axis, reason,
         remedy + ", or give the output memory of its own");
}

}  // namespace

void check_overwrite(const Graph& graph, const Tensor& output, const Tensor& input) {
  if (output.type() != input.type() || !arith::same_shape(output.shape(), input.shape())) {
    throw InputError(fmt::format("{} cannot overwrite {}, whose type or shape is different",
                                 output.name(), input.name()));
  }
  const Node& writer = *graph.find(output.definition());
  if (tensor::as_history(*writer.key)) {
    refuse_overwrite(input, writer, {},
                     "a recurrence writes it while later steps are still to come",
                     "Overwrite the input with a copy of it");
  }
  for (const Node& reader : graph.stages) {
    if (&root_of(graph, reader) <= &root_of(graph, writer)) continue;
    if (reads_of(reader.definition, input.definition()).empty()) continue;
    refuse_overwrite(input, writer, {}, reader.name() + " reads it in a later kernel",
                     "Compute both in one kernel");
  }
}

void check_read_before_overwrite(const KernelNests& kernel, const Nest& reader,
                                 const std::vector<Expr>& indices, const Expr& guard,
                                 const Tensor& output, const Tensor& input) {
  const auto writer = std::ranges::find(kernel.nests, output.definition(),
                                        [](const Nest& nest) { return nest.node.key; });
  if (writer == kernel.nests.end()) return;
  const Nest& root = kernel.nests.front();
  if (writer->host != nullptr && !covering_read(writer->node, root.node).defined()) {
    refuse_overwrite(input, writer->node, {},
                     "it is stored while " + root.node.name() + " reduces it",
                     "Leave it as a kernel of its own");
  }
  arith::Facts facts = kernel.facts;
  facts.assume(guard);
  // An empty stage overwrites nothing. Knowing that lets a fused loop's parts be joined again.
  for (const Var& axis : root.node.definition.axes) facts.assume(root.extents.at(axis) > 0);

  // A stage at one of the root's loops runs ahead of all the stores in that iteration.
  std::size_t shared_loops = root.node.loops.size();
  for (const Nest* guest = &reader; guest != &root; guest = guest->host) {
    shared_loops = guest->position + 1;
  }
  const AxisMap storing = loops_that_store(root, writer->node, indices);
  std::array<bool, 3> has_owner{};
  for (std::size_t i = 0; i < root.node.loops.size(); ++i) {
    const Loop& loop = root.node.loops[i];
    if (!storing.contains(loop.var) || (i >= shared_loops && !loop.is_spread())) continue;
    if (loop.on_threads()) has_owner[*loop.index] = true;
    if (arith::proves(storing.at(loop.var) == root.offsets.at(loop.var), facts)) continue;
    refuse_overwrite(input, root.node, loop.var,
                     fmt::format("{} may read an element that another {} overwrites",
                                 reader.node.name(), loop.is_spread() ? "thread" : "iteration"),
                     "Let each thread read only the elements that it is about to write");
  }
  // Along the other thread indices, the first thread stores.
  for (int d = 0; d < 3; ++d) {
    if (has_owner[d] || arith::proves(ir::thread_index(d) < 1, facts)) continue;
    refuse_overwrite(input, root.node, {},
                     reader.node.name() + " reads an element in threads that do not store it",
                     "Let each thread read only the elements that it is about to write");
  }
}

}  // namespace warpfold::scheduling
