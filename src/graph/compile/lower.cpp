// Compiles a model: the passes, then one plan that makes the weights and one for each run.
#include "graph/compile/lower.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "driver/jit.h"
#include "graph/compile/network_planner.h"
#include "graph/compile/progress.h"
#include "graph/compile/weights.h"
#include "runtime/models/network.h"

namespace warpfold {
namespace graph {
namespace {

using Home = NetworkPlanner::Home;

ValueMap<Place> optimise(Graph& graph, const Target& target) {
  remove_dead_nodes(graph);
  multiply_codes(graph, target);
  fold_constants(graph);
  round_operands(graph, target);
  inline_formulas(graph);
  distribute_over_concats(graph);
  if (target.math() != Math::strict) fold_affine_chains(graph);
  fuse_epilogues(graph);
  inline_formulas(graph);
  choose_layouts(graph, target);
  fuse_prologues(graph);
  narrow_weights(graph, target);
  cut_into_bands(graph, target);
  ValueMap<Place> places = place_values(graph, target);
  group_sweeps(graph, places, target);
  group_formulas(graph, places);
  update_state_in_place(graph, places, target);
  return places;
}

Operator overwriting(const Operator& op, std::size_t output, std::size_t input) {
  std::vector<Variant> variants = op.variants();
  for (Variant& variant : variants) {
    std::vector<Parameter>& parameters = variant.parameters;
    parameters.at(output) = in_place(parameters.at(output).tensor, parameters.at(input).tensor);
  }
  return Operator(std::move(variants));
}

class Compiler {
 public:
  Compiler(Graph graph, const Target& target)
      : graph_(std::move(graph)), target_(target), places_(optimise(graph_, target)) {
    for (const Node& node : graph_.nodes) {
      for (const Tensor& result : node.results) {
        if (node.constant) computed_once_.insert(root_of(result, places_));
      }
    }
    make_steps();
    overwrite_residuals();
  }

  LoweredModel run(const CompileOptions& options, SharedWeights* shared) {
    NetworkPlanner planner(graph_, places_, target_);
    for (const Home home : {Home::input, Home::output, Home::state}) {
      for (const Graph::Port& port : home == Home::output ? graph_.outputs : graph_.inputs) {
        if (port.is_state != (home == Home::state)) continue;
        runtime::NetworkPlan::Buffer& buffer = planner.add_buffer(port.value, home);
        buffer.name = port.name;
        buffer.shape_text = port.shape_text;
      }
    }
    // The bodies of loops and branches share weights with each other, as a file's plans do.
    SharedWeights own;
    const bool has_bodies = std::ranges::count(graph_.nodes, Kind::control, &Node::kind) > 0;
    add_steps(planner, options, shared == nullptr && has_bodies ? &own : shared);
    planner.add_kept_sizes();
    return std::move(planner).finish();
  }

 private:
  void add_steps(NetworkPlanner& planner, const CompileOptions& options, SharedWeights* shared) {
    const std::vector<Tensor> roots = constants_read_by(steps_);
    planner.add_weights(roots,
                        make_weights(graph_, places_, setup_, roots, tables(), options, shared));
    const auto add_body = [&](const Control::Body& body) {
      Compiler compiler(body.graph, target_);
      NetworkPlanner inner(planner, compiler.graph_, compiler.places_);
      compiler.add_steps(inner, options, shared);
      return inner.leave(body);
    };
    for (const Step& step : steps_) {
      if (step.op) {
        planner.add_step(step.node->name, step.call, *step.op);
      } else if (step.node->control) {
        planner.add_control(*step.node, add_body);
      } else {
        planner.add_size_read(*step.node);
      }
    }
    planner.add_requirements();
  }

  bool is_constant(const Tensor& value) const {
    const Tensor root = root_of(value, places_);
    return graph_.constants.contains(root) || computed_once_.contains(root);
  }

  // The node's operands that are worth rearranging ahead of the runs.
  ValueSet constant_operands(const Node& node) const {
    const auto is_fixed = [](const Expr& size) { return size.constant().has_value(); };
    ValueSet constants;
    for (const Tensor& value : operands_of(node)) {
      const auto place = places_.find(value);
      if (!node.constant && is_constant(value) && std::ranges::all_of(value.shape(), is_fixed) &&
          (place == places_.end() || (is_fixed(place->second.offset) &&
                                      std::ranges::all_of(place->second.strides, is_fixed)))) {
        constants.insert(value);
      }
    }
    return constants;
  }

  // Equal layers are scheduled once.
  void make_steps() {
    std::vector<Call> calls(graph_.nodes.size());
    in_parallel(calls.size(), [&](std::size_t i) {
      const Node& node = graph_.nodes[i];
      in_layer(node.name, [&] {
        calls[i] = call_for(node, constant_operands(node), graph_, places_,
                            node.constant ? host_ : target_);
      });
    });
    std::map<std::pair<std::string, bool>, std::size_t> positions;
    std::vector<std::size_t> firsts;
    for (std::size_t i = 0; i < calls.size(); ++i) {
      const std::pair key(calls[i].key, graph_.nodes[i].constant);
      if (calls[i].make && positions.emplace(key, firsts.size()).second) firsts.push_back(i);
    }
    std::vector<std::optional<Operators>> operators(firsts.size());
    Progress progress("scheduled", firsts.size());
    in_parallel(firsts.size(), [&](std::size_t k) {
      in_layer(graph_.nodes[firsts[k]].name, [&] { operators[k] = calls[firsts[k]].make(); });
      progress.advance();
    });
    for (std::size_t i = 0; i < calls.size(); ++i) {
      const Node& node = graph_.nodes[i];
      Step step{&node, std::move(calls[i])};
      if (step.call.make) {
        const Operators& made = *operators[positions.at({step.call.key, node.constant})];
        step.op = made.run;
        for (const Packer& packer : made.packers) add_packing(step, packer);
      }
      (node.constant ? setup_ : steps_).push_back(std::move(step));
    }
  }

  // Layers that pack the same weights in the same way share the result.
  void add_packing(Step& step, const Packer& packer) {
    Tensor& weights = step.call.tensors[packer.argument];
    Tensor& packed = packed_[weights][packer.key];
    if (!packed.definition()) {
      const Tensor& model = packer.op.variants()[0].parameters.back().tensor;
      packed = placeholder(weights.name(), simplified(model.shape()), model.type());
      computed_once_.insert(packed);
      setup_.push_back({step.node, {"pack", {weights, packed}, {}, packer.key}, packer.op});
    }
    weights = packed;
  }

  // Stores a result over a value that only its epilogue still reads, wherever that is proved safe.
  void overwrite_residuals() {
    ValueSet ports;
    for (const auto* list : {&graph_.inputs, &graph_.outputs}) {
      for (const Graph::Port& port : *list) ports.insert(port.value);
    }
    const auto root = [&](const Tensor& value) { return root_of(value, places_); };
    const auto is_own_buffer = [&](const Tensor& value) {
      return root(value) == value && !ports.contains(value) && !is_constant(value);
    };
    ValueMap<const Step*> first_uses;
    ValueMap<const Step*> last_uses;
    for (const Step& step : steps_) {
      for (const Tensor& value : step.call.tensors) {
        first_uses.emplace(root(value), &step);
        last_uses[root(value)] = &step;
      }
    }
    // Last first, so that a run of residuals ends up in the buffer of the first.
    for (Step& step : std::views::reverse(steps_)) {
      if (!step.node->is_tiled || step.node->results.size() != 1) continue;
      const std::vector<Tensor> operands = operands_of(*step.node);
      const std::vector<Tensor>& tensors = step.call.tensors;
      const Tensor& result = tensors.back();
      if (!is_own_buffer(result) || first_uses[result] != &step) continue;
      for (std::size_t i = 0; i + 1 < tensors.size(); ++i) {
        const Tensor& input = tensors[i];
        if (!is_own_buffer(input) || last_uses[input] != &step || input.type() != result.type() ||
            !std::ranges::equal(input.shape(), result.shape(), same_size) ||
            std::ranges::count(tensors, input, root) != 1 ||
            std::ranges::count(operands, input) != 0) {
          continue;
        }
        const KernelSource source{step.node->name, step.call.key + " over " + std::to_string(i),
                                  overwriting(*step.op, tensors.size() - 1, i)};
        if (!is_legal(source, target_)) continue;
        step.call.key = source.key;
        step.op = source.op;
        store_over(result, input, places_);
        break;
      }
    }
  }

  std::vector<Tensor> constants_read_by(const std::vector<Step>& steps) const {
    std::vector<Tensor> roots;
    ValueSet seen;
    for (const Step& step : steps) {
      for (const Tensor& value : step.call.tensors) {
        const Tensor root = root_of(value, places_);
        if (is_constant(root) && seen.insert(root).second) roots.push_back(root);
      }
    }
    return roots;
  }

  // The values in which a CPU only looks rows up, such as a table of embeddings.
  ValueSet tables() const {
    if (target_.is_gpu()) return {};
    ValueSet looked_up;
    ValueSet streamed;
    for (const Step& step : steps_) {
      for (const Expr& read : reads_of(*step.node)) {
        const Tensor value = tensor::tensor_of(read);
        if (std::ranges::count(step.call.tensors, value) == 0) continue;  // It is packed.
        (is_gather(read) ? looked_up : streamed).insert(root_of(value, places_));
      }
    }
    std::erase_if(looked_up, [&](const Tensor& value) { return streamed.contains(value); });
    return looked_up;
  }

  Graph graph_;
  const Target& target_;
  const Target host_{"cpu"};
  ValueMap<Place> places_;
  ValueSet computed_once_;  // Roots.
  ValueMap<std::map<std::string, Tensor>> packed_;
  std::vector<Step> setup_;
  std::vector<Step> steps_;
};

Device first_device_for(const Target& target) {
  for (const DeviceInfo& info : devices(target.device_kind())) {
    if (driver::backend_of(target).runs_on(target.info(), info)) return info.device;
  }
  return {target.device_kind()};  // Loading there says what to compile for.
}

}  // namespace

LoweredModel lower_model(Graph graph, const Target& target, const CompileOptions& options,
                         SharedWeights* shared) {
  if (graph.outputs.empty()) throw InputError("the model has no output. Name one with output");
  return Compiler(std::move(graph), target).run(options, shared);
}

Model instantiate(LoweredModel lowered, const Target& target, const CompileOptions& options) {
  runtime::NetworkPlan& plan = lowered.plan;
  plan.emulated = options.emulate && target.is_gpu();
  plan.device = target.is_gpu() && !plan.emulated ? first_device_for(target) : Device();
  const auto packer = [target, options](DType type, std::size_t rank) {
    return compile(input_packer(type, rank, target), target, options);
  };
  return Model(std::make_shared<runtime::Network>(std::move(plan),
                                                  build_kernels(lowered.kernels, target, options),
                                                  std::move(lowered.weights), packer));
}

Model compile_sharing(const ModelBuilder& builder, const Target& target,
                      const CompileOptions& options, SharedWeights* shared) {
  if (!options.emulate) devices(target.device_kind());  // Throws if there is none.
  return instantiate(lower_model(builder.graph(), target, options, shared), target, options);
}

}  // namespace graph

Model compile(const ModelBuilder& builder, const Target& target, const CompileOptions& options) {
  return graph::compile_sharing(builder, target, options, nullptr);
}

}  // namespace warpfold
