// Emits a fold, whose steps run in turn.
#include "scheduling/rewrites/fold.h"

#include "scheduling/emit/stage_emitter.h"

namespace warpfold::scheduling {
namespace {

using ir::Block;

class FoldEmitter : public StageEmitter {
 public:
  using StageEmitter::StageEmitter;

 private:
  Block body() override {
    const Positions rest = independent_loops(first_);
    Block step;
    if (node_.definition.has_inner_stages()) {
      for (const Nest& copy : replacements(context_.kernel, nest_)) {
        ir::append(step, ir::instantiate(emit_stage(copy, context_), {}));
      }
      Block out = hosting(first_, step_position(node_) + 1, std::move(step));
      ir::append(out, over(rest, finish({})));
      return out;
    }
    const Cells state = cells("_state", rest);
    Block start;
    const Tuple initial = lower(reduction().initial, live_, start);
    Block out = over(rest, state.store(initial, std::move(start)));
    for (std::size_t i = 0; i < initial.size(); ++i) {
      step.emplace_back(ir::Let{reduction().results[i], state.load()[i]});
    }
    const auto [present, values] = element(step);
    ir::append(step, ir::guarded(present, state.store(values)));
    ir::append(out, hosting(first_, end_, std::move(step)));
    ir::append(out, over(rest, finish(state.load())));
    return out;
  }
};

}  // namespace

Block emit_fold(const Nest& nest, KernelContext& context) {
  return FoldEmitter(nest, context).emit();
}

}  // namespace warpfold::scheduling
