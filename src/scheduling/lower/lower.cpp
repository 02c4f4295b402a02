#include "scheduling/lower/lower.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>

#include "arith/simplify.h"
#include "arith/statements.h"
#include "ir/text.h"
#include "scheduling/axis_classes.h"
#include "scheduling/emit/emit.h"
#include "scheduling/lower/concatenation.h"
#include "scheduling/lower/overwrite.h"
#include "scheduling/lower/pipeline.h"
#include "scheduling/lower/placement.h"
#include "scheduling/reads.h"
#include "scheduling/rewrites/complex.h"
#include "scheduling/rewrites/fold.h"
#include "scheduling/rewrites/lanes.h"
#include "scheduling/rewrites/partial_results.h"
#include "scheduling/rewrites/scatter.h"
#include "scheduling/rewrites/sparse_scatter.h"
#include "tensor/recurrence.h"
#include "warpfold/error.h"

namespace warpfold {
namespace scheduling {
namespace {

using Role = ir::ProgramParameter::Role;

// Returns the buffer of the input that `parameter` may overwrite.
ir::Buffer add_overwrite(const Parameter& parameter, Globals& globals) {
  const Tensor& output = parameter.tensor;
  const Tensor& input = parameter.overwritten;
  const auto entry = globals.tensors.find({input.definition(), input.component()});
  if (output.definition()->is_input() || !input.definition()->is_input() ||
      entry == globals.tensors.end() || entry->second.overwriter.definition()) {
    throw InputError(
        fmt::format("{} cannot overwrite {}. Only an output can overwrite an input, which comes "
                    "before it among the parameters and which no other output overwrites",
                    output.name(), input.name()));
  }
  entry->second.overwriter = output;
  return entry->second.buffer;
}

void add_parameter(const Parameter& parameter, const Graph& graph, ArgumentLayout layout,
                   ir::Program& program, Globals& globals) {
  if (parameter.scalar.defined()) {
    if (std::ranges::any_of(program.parameters, [&](const auto& other) {
          return ir::equal(other.scalar, parameter.scalar);
        })) {
      throw InputError(parameter.scalar.name() + " is listed twice among the parameters");
    }
    program.parameters.push_back({.role = Role::scalar, .scalar = parameter.scalar});
    return;
  }
  const Tensor& tensor = parameter.tensor;
  const std::string name = tensor.name();
  const bool input = tensor.definition()->is_input();
  if (const Node* node = graph.find(tensor.definition());
      !input && (node == nullptr || !node->output)) {
    throw InputError(name + " is a parameter, but not an input or one of the schedule's outputs");
  }
  if (globals.find(tensor) != nullptr)
    throw InputError(name + " is listed twice among the parameters");
  Globals::Entry entry{ir::make_buffer({name, tensor.type(), {}, {}, layout.alignment})};
  for (int d = 0; d < tensor.rank() && !layout.dense; ++d) {
    entry.strides.emplace_back(fmt::format("{}_stride{}", name, d));
  }
  if (!layout.dense && std::ranges::count(graph.unit_strides, tensor) > 0 &&
      std::ranges::none_of(graph.strides, [&](const auto& set) { return set.first == tensor; })) {
    program.assumptions.push_back(entry.strides.back() == 1);
  }
  for (const auto& [given, conditions] : graph.strides) {
    if (given != tensor) continue;
    entry.strides.clear();
    for (int d = 0; d < tensor.rank(); ++d) {
      entry.strides.emplace_back(conditions[d]->args[0]);
      if (!ir::is_constant(tensor.shape()[d], 1)) program.assumptions.push_back(conditions[d]);
    }
  }
  program.parameters.push_back(
      {input ? Role::input : Role::output, entry.buffer, tensor.shape(), entry.strides});
  if (parameter.overwritten.definition()) {
    program.parameters.back().overwritten = add_overwrite(parameter, globals);
  }
  globals.tensors[{tensor.definition(), tensor.component()}] = std::move(entry);
}

bool is_read_by_another_kernel(const Graph& graph, const Node& node, const Tensor& value) {
  return std::ranges::any_of(graph.stages, [&](const Node& reader) {
    return &root_of(graph, reader) != &root_of(graph, node) &&
           std::ranges::count(reads_of(reader.definition, node.key), value, tensor::tensor_of) > 0;
  });
}

// Lets a stage take over the temporary of an earlier one of its name, such as the previous slice of
// a large tensor, once no kernel reads that. Messages about the buffer then still have its name.
class TemporaryPool {
 public:
  TemporaryPool(const Graph& graph, Globals& globals) : globals_(globals) {
    for (const Node& node : graph.stages) {
      for (const Expr& read : reads_of(node.definition)) {
        const Node*& last = last_readers_[tensor::tensor_of(read).definition()];
        last = std::max(last, &root_of(graph, node), std::less());
      }
    }
  }

  void add(const Node& node, const Tensor& tensor) {
    if (node.host || node.definition.is_scatter() || !node.storage.empty() ||
        tensor::as_history(*node.key))
      return globals_.add_temporary(tensor, node.storage);
    std::vector<Buffer>& buffers = buffers_[tensor.name()];
    const auto free = std::ranges::find_if(buffers, [&](const Buffer& buffer) {
      const auto fits = [](const Expr& a, const Expr& b) { return arith::proves(a <= b, {}); };
      return std::less()(buffer.last_reader, &node) && buffer.first.type() == tensor.type() &&
             std::ranges::equal(tensor.shape(), buffer.first.shape(), fits);
    });
    const Node* const last_reader = std::max(last_readers_[node.key], &node, std::less());
    if (free == buffers.end()) {
      globals_.add_temporary(tensor);
      buffers.push_back({tensor, last_reader});
      return;
    }
    globals_.tensors[{node.key, tensor.component()}] = *globals_.find(free->first);
    free->last_reader = last_reader;
  }

 private:
  struct Buffer {
    Tensor first;
    const Node* last_reader;
  };

  Globals& globals_;
  std::map<Key, const Node*> last_readers_;  // The outermost stages of their kernels.
  std::map<std::string, std::vector<Buffer>> buffers_;
};

// A value needs a temporary if it passes between kernels and is not a parameter.
void add_temporaries(const Graph& graph, const Node& node, const Globals& globals,
                     TemporaryPool& pool) {
  bool taken = false;
  for (int i = 0; i < std::ssize(node.key->types); ++i) {
    const Tensor tensor(node.key, i);
    taken = taken || globals.find(tensor) != nullptr;
    if (globals.find(tensor) != nullptr) continue;
    if (node.host && !(node.output && is_read_by_another_kernel(graph, node, tensor))) continue;
    pool.add(node, tensor);
  }
  if (node.output && !taken) {
    throw InputError("the output " + node.name() + " is not among the parameters");
  }
}

// Each variable that is used and that no stage defines, with the name of what uses it.
void for_each_scalar(const Graph& graph,
                     const std::function<void(const Expr&, const std::string& user)>& note) {
  const auto search = [&](const Expr& e, const ir::ExprSet& defined, const std::string& user) {
    ir::visit(e, [&](const Expr& part) {
      if (part->op == ir::Op::variable && !defined.contains(part)) note(part, user);
    });
  };
  const ir::ExprSet captured = fold_variables(graph);
  for (const Node& node : graph.stages) {
    ir::ExprSet own = captured;
    for (const Var& axis : root_axes(node)) own.insert(axis);
    for (const Loop& loop : node.loops) own.insert(loop.var);
    if (const auto& reduction = node.definition.reduction) {
      own.insert(reduction->results.begin(), reduction->results.end());
    }
    tensor::for_each_expr(node.definition, [&](const Expr& e) { search(e, own, node.name()); });
    for (const Expr& element : node.prefetches) search(element, own, node.name());
    for (const Expr& size : node.definition.shape) search(size, captured, node.name());
    for (const Expr& read : reads_of(node.definition)) {
      for (const Expr& size : tensor::tensor_of(read).shape()) search(size, captured, node.name());
    }
  }
  for (const Expr& condition : graph.assumptions) search(condition, {}, "an assumption");
}

void check_inputs(const Graph& graph, const Globals& globals, const ir::ExprSet& scalars) {
  for (const Node& node : graph.stages) {
    for (const Expr& read : reads_of(node.definition)) {
      const Tensor tensor = tensor::tensor_of(read);
      if (tensor.definition()->is_input() && globals.find(tensor) == nullptr) {
        throw InputError(fmt::format("{} reads the input {}, which is not among the parameters",
                                     node.name(), tensor.name()));
      }
    }
  }
  for_each_scalar(graph, [&](const Expr& scalar, const std::string& user) {
    if (scalars.contains(scalar)) return;
    throw InputError(
        fmt::format("{} uses {}, which is not one of its axes or a size of any "
                    "parameter. List it among the parameters",
                    user, scalar->name));
  });
}

// The inputs, any scalars that their shapes do not give, and the outputs.
std::vector<Parameter> natural_parameters(const Graph& graph) {
  std::vector<Tensor> tensors;
  for (const Node& node : graph.stages) {
    for (const Expr& read : reads_of(node.definition)) {
      const Tensor tensor = tensor::tensor_of(read);
      if (tensor.definition()->is_input() && std::ranges::count(tensors, tensor) == 0) {
        tensors.push_back(tensor);
      }
    }
  }
  for (const Node& node : graph.stages) {
    for (int i = 0; i < std::ssize(node.key->types) && node.output; ++i) {
      tensors.emplace_back(node.key, i);
    }
  }
  std::vector<Parameter> parameters(tensors.begin(), tensors.end());
  ir::ExprSet given;
  for (const Tensor& tensor : tensors) given.insert(tensor.shape().begin(), tensor.shape().end());
  for_each_scalar(graph, [&](const Expr& scalar, const std::string&) {
    if (given.insert(scalar).second) parameters.emplace_back(Var(scalar));
  });
  return parameters;
}

}  // namespace

ir::Program lower(Graph graph, const std::vector<Parameter>& parameters,
                  const ir::TargetInfo* target, ArgumentLayout layout) {
  ir::Program program{.name = graph.stages.back().name()};
  inline_stages(graph);
  check_folds(graph);
  tie_outputs(graph);
  check_placement(graph, target);
  const auto sparse = make_scatters_sparse(graph, parameters, target);
  split_across_blocks(graph);
  spread_over_lanes(graph, lane_layout(target));
  check_folds(graph);
  sort_updates(graph, target);
  limit_pipelines(graph, target);
  check_placement(graph, target);
  program.assumptions = graph.assumptions;

  Globals globals;
  for (const Parameter& parameter : parameters) {
    add_parameter(parameter, graph, layout, program, globals);
    if (parameter.overwritten.definition()) {
      check_overwrite(graph, parameter.tensor, parameter.overwritten);
    }
  }
  std::set<Key> concatenations;
  for (const Node& node : graph.stages) {
    if (node.output && store_parts_in_place(graph, node, globals)) concatenations.insert(node.key);
  }
  TemporaryPool pool(graph, globals);
  for (const Node& node : graph.stages) {
    add_temporaries(graph, node, globals, pool);
    if (tensor::as_history(*node.key)) globals.histories.push_back(node.key);
  }
  const std::vector<Var> scalar_list = ir::scalars_of(program);
  const ir::ExprSet scalars(scalar_list.begin(), scalar_list.end());
  check_inputs(graph, globals, scalars);

  arith::Facts facts = arith::facts_of(program);
  for (const Node& node : graph.stages) {
    for (const Expr& size : node.definition.shape) {
      if (arith::proves(size >= 0, facts)) continue;
      program.assumptions.push_back(size >= 0);
      facts.assume(size >= 0);
    }
  }
  for (const Node& node : graph.stages) {
    if (node.host || tensor::as_history(*node.key) || concatenations.contains(node.key)) continue;
    for (const Key& key : globals.histories) {
      const tensor::History history = tensor::as_history(*key).value();
      if (history.axis || history.recurrence.definition() != node.key) continue;
      Graph zeros{.stages = {*graph.find(key)}};
      zeros.stages[0].definition.reduction.reset();
      program.functions.push_back(emit_kernel(
          infer_nests(zeros, zeros.stages[0], facts, scalars, target), globals, target));
    }
    if (const auto inputs = sparse.find(node.key); inputs != sparse.end()) {
      program.functions.push_back(
          emit_copy_if_apart(node.key, inputs->second, facts, scalars, globals, target));
    }
    program.functions.push_back(
        node.definition.is_scatter()
            ? emit_scatter(node, sparse.contains(node.key), facts, scalars, globals, target)
            : emit_kernel(infer_nests(graph, node, facts, scalars, target), globals, target));
  }
  program.temporaries = globals.temporaries;
  program.error_word = globals.error_word;
  program = split_complex(std::move(program), layout.alignment);
  for (ir::Function& function : program.functions) {
    function.body = arith::simplify(std::move(function.body), arith::facts_of(program, function));
  }
  return program;
}

ir::Program lower_parameters(const Graph& graph, const std::vector<Parameter>& parameters,
                             ArgumentLayout layout) {
  ir::Program program;
  Globals globals;
  for (const Parameter& parameter : parameters) {
    add_parameter(parameter, graph, layout, program, globals);
  }
  return split_complex(std::move(program), layout.alignment);
}

}  // namespace scheduling

std::string Schedule::to_string() const {
  return ir::to_text(scheduling::lower(*graph_, scheduling::natural_parameters(*graph_), nullptr));
}

}  // namespace warpfold
