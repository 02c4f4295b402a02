// Giving one read of a stage a stage of its own.
#include <algorithm>
#include <ranges>

#include "scheduling/lower/placement.h"
#include "scheduling/reads.h"

namespace warpfold {
namespace {

using scheduling::Node;
using tensor::Definition;

// The definition of `node`, with the stages that are inlined so far written out in it.
Definition with_inlined_stages(Node node, const scheduling::Graph& graph) {
  for (const Node& other : std::views::reverse(graph.stages)) {
    if (other.inlined) scheduling::inline_into(node, other);
  }
  return std::move(node.definition);
}

// Where the read is out of range the copy holds 0. The reader keeps its own guards.
Node copy_of(const Expr& read, const Definition& reader, Memory memory) {
  Definition copy{.name = read->name + (memory == shared ? "_shared" : "_local"),
                  .types = {read->type},
                  .body = {read}};
  ir::ExprSet taken;
  for (const Expr& index : read->args) {
    for (std::size_t d = 0; d < reader.axes.size(); ++d) {
      if (!ir::uses(index, reader.axes[d]) || !taken.insert(reader.axes[d]).second) continue;
      copy.axes.push_back(reader.axes[d]);
      copy.shape.push_back(reader.shape[d]);
    }
  }
  scheduling::check_reads(copy);
  copy.body[0] = ir::rewrite(copy.body[0], [](const Expr& e) {
    return scheduling::is_out_of_range(e) ? ir::constant(e->type, 0) : e;
  });
  Node node(std::make_shared<const Definition>(std::move(copy)));
  node.memory = memory;
  return node;
}

}  // namespace

Tensor Schedule::cache_element(const Tensor& reader, const Expr& read, Memory memory) {
  Node& node = graph_->at(reader);
  const auto refuse = [&](const std::string& reason, const std::string& remedy) {
    scheduling::refuse("cache " + read.to_string() + " for", node, {}, reason, remedy);
  };
  const auto is_it = [&](const Expr& e) { return ir::equal(e, read); };
  Definition definition = with_inlined_stages(node, *graph_);
  if (std::ranges::none_of(scheduling::reads_of(definition), is_it)) {
    refuse("it makes no such read", "Pass a read such as x(j, i), over the stage's own axes");
  }
  ir::ExprSet late;
  if (const auto& reduction = definition.reduction) {
    late.insert(reduction->results.begin(), reduction->results.end());
    for (const auto& axis : reduction->axes) late.insert(axis.var);
  }
  for (const Expr& index : read->args) {
    if (ir::contains(index,
                     [&](const Expr& e) { return e->op == ir::Op::read || late.contains(e); })) {
      refuse("an index of it reads a tensor or follows the reduction", "Use cache_read");
    }
  }

  Node copy = copy_of(read, definition, memory);
  Tensor result(copy.key, 0);
  const Expr element = result(Tuple(copy.key->axes.begin(), copy.key->axes.end()));
  scheduling::replace_reads(definition, tensor::tensor_of(read).definition(),
                            [&](const Expr& e) { return is_it(e) ? element : e; });
  node.definition = std::move(definition);
  graph_->insert_before(reader.definition(), std::move(copy));
  return result;
}

}  // namespace warpfold
