// The primitives that add a stage: the caches, and rfactor.
#include <algorithm>
#include <ranges>

#include "scheduling/lower/placement.h"
#include "scheduling/reads.h"
#include "scheduling/rewrites/partial_results.h"
#include "warpfold/error.h"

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
  if (scheduling::is_gather(read) ||
      ir::contains(read, [&](const Expr& e) { return late.contains(e); })) {
    refuse("an index of it reads a tensor or follows the reduction", "Use cache_read");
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

Tensor Schedule::cache_read(const Tensor& tensor, Memory memory,
                            const std::vector<Tensor>& readers) {
  const Tensor copy =
      compute(tensor.name() + (memory == shared ? "_shared" : "_local"), tensor.shape(),
              [&](const std::vector<Expr>& i) { return tensor(i); });
  const auto reads_tensor = [&](const Node& node) {
    return std::ranges::any_of(scheduling::reads_of(node.definition),
                               [&](const Expr& read) { return tensor::tensor_of(read) == tensor; });
  };
  for (const Tensor& reader : readers) {
    if (const Node& node = graph_->at(reader); !reads_tensor(node)) {
      refuse("cache " + tensor.name() + " for", node, {}, "it does not read that tensor",
             "Name the stages that read it directly");
    }
  }
  scheduling::Key first;
  for (Node& node : graph_->stages) {
    const bool chosen =
        readers.empty() || std::ranges::count(readers, node.key, &Tensor::definition) > 0;
    if (!chosen || !reads_tensor(node)) continue;
    if (!first) first = node.key;
    scheduling::replace_reads(node.definition, tensor.definition(), [&](const Expr& read) {
      return read->integer == tensor.component() ? copy(read->args) : read;
    });
  }
  if (!first) {
    throw ScheduleError("cache reads of", tensor.name(), "", "no stage of this schedule reads it",
                        "Cache a tensor that some stage reads");
  }
  Node node(copy.definition());
  node.memory = memory;
  graph_->insert_before(first, std::move(node));
  return copy;
}

Tensor Schedule::cache_write(const Tensor& tensor, Memory memory) {
  Node& node = graph_->at(tensor);
  if (const auto loop = std::ranges::find_if(node.loops, &scheduling::Loop::combines);
      loop != node.loops.end() &&
      (node.relations.size() != scheduling::independent_relations(node).size() ||
       std::ranges::any_of(node.loops,
                           [](const auto& l) { return l.combines && !l.is_plain(); }))) {
    refuse("cache writes along", node, loop->var, "its reduction or scan is already scheduled",
           "Call cache_write first, and schedule the stage that it returns");
  }
  if (node.definition.has_inner_stages()) {
    refuse("cache writes of", node, {}, "it is a fold with inner stages",
           "Define a copy of it, and compute the fold inside that");
  }
  tensor::Definition definition = node.definition;
  definition.name += memory == shared ? "_shared" : "_local";
  Node work = scheduling::make_node(std::move(definition));
  work.memory = memory;
  work.prefetches = std::exchange(node.prefetches, {});
  const Tensor result(work.key, tensor.component());

  for (Node& guest : graph_->stages) {
    if (guest.host != node.key || node.is_scan()) continue;
    if (node.loops[*node.position_of(guest.host_axis)].combines) guest.host = work.key;
  }
  if (!node.is_scan()) scheduling::drop_combining_loops(node);
  for (auto& loop : node.loops) loop.combines = false;
  node.definition.reduction.reset();
  node.definition.body = scheduling::read_all(work.key, node.definition.axes);
  graph_->insert_before(tensor.definition(), std::move(work));
  return result;
}

Tensor Schedule::rfactor(const Tensor& tensor, const Var& axis) {
  Node& node = graph_->at(tensor);
  const scheduling::Loop& loop = node.loops[loop_position(node, axis, "rfactor")];
  if (!loop.combines || node.is_scan()) {
    refuse("rfactor", node, axis, "it is not a reduction axis",
           "Use a reduction loop; to spread a scan over blocks, bind its outermost loop to them");
  }
  if (!loop.is_plain()) {
    refuse("rfactor", node, axis, "it is already bound, vectorized, unrolled or parallel",
           "Call rfactor first, and then mark the loop in either stage");
  }
  Node partial = scheduling::partial_results(node, loop, "rfactor");
  for (Node& guest : graph_->stages) {
    if (guest.host == node.key) guest.host = partial.key;
  }
  scheduling::combine_partials(node, partial);
  node.move_vector_last();
  const Tensor result(partial.key,
                      std::min<int>(tensor.component(), partial.key->types.size() - 1));
  graph_->insert_before(tensor.definition(), std::move(partial));
  return result;
}

}  // namespace warpfold
