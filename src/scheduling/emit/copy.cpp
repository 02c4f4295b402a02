// Emits the copy that a sparse scatter starts from, when a call gives it separate memory.
#include "scheduling/emit/emit.h"
#include "tensor/index.h"

namespace warpfold::scheduling {
namespace {

constexpr int threads_per_block = 256;
constexpr int elements_per_task = 4096;

Node copy_of(const Key& key, const std::vector<Tensor>& inputs, const ir::TargetInfo* target) {
  const std::vector<Tensor> copy = compute("copy", key->shape, [&](const Index& element) {
    Tuple values;
    for (const Tensor& input : inputs) values.push_back(input(element));
    return values;
  });
  const Schedule s(copy);
  if (target != nullptr) {
    Stage stage = s[copy[0]];
    std::vector<Var> loops = stage.loops();
    int lanes = target->vector_bytes / inputs[0].type().bytes();
    if (target->gpu && key->shape.back().constant().value_or(1) % lanes != 0) lanes = 1;
    const auto [run, step, lane] =
        stage.split(loops.back(), target->gpu ? 1 : elements_per_task / lanes, lanes);
    loops.back() = run;
    if (lanes > 1) stage.vectorize(lane);
    if (target->gpu) {
      const auto [block, thread] = stage.split(stage.fuse(loops), threads_per_block);
      stage.bind(block, block_x).bind(thread, thread_x);
    } else {
      stage.parallel(stage.fuse(loops));
    }
  }
  Node node = s.graph().stages.back();
  node.key = key;
  return node;
}

}  // namespace

ir::Function emit_copy_if_apart(const Key& key, const std::vector<Tensor>& inputs,
                                const arith::Facts& facts, const ir::ExprSet& scalars,
                                Globals globals, const ir::TargetInfo* target) {
  // A call passes the same view for an input and its output, or views that do not overlap.
  Expr in_place = true;
  for (int i = 0; i < std::ssize(inputs); ++i) {
    Globals::Entry& input = globals.tensors.at({inputs[i].definition(), inputs[i].component()});
    const Expr same =
        ir::address(input.buffer, 0) == ir::address(globals.find({key, i})->buffer, 0);
    in_place = i == 0 ? same : in_place && same;
    input.overwriter = {};  // Copying an element to itself needs no proof that it is safe.
  }
  const Graph alone{{copy_of(key, inputs, target)}};
  ir::Function copy =
      emit_kernel(infer_nests(alone, alone.stages[0], facts, scalars, target), globals, target);
  copy.name += "_copy";
  copy.grid[0] = select(in_place, 0, copy.grid[0]);
  return copy;
}

}  // namespace warpfold::scheduling
