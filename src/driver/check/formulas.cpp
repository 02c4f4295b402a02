#include "driver/check/formulas.h"

#include <algorithm>
#include <map>

#include "scheduling/reads.h"

namespace warpfold::driver {

std::vector<Parameter> formulas_of(const Operator& op) {
  using scheduling::Key;
  auto [schedule, parameters] = op.variants().front();
  std::vector<Tensor> given;
  for (const Parameter& parameter : parameters) {
    if (parameter.tensor.definition()) given.push_back(parameter.tensor);
  }
  const auto is_missing = [&](const Key& key) {
    return key->is_input() && std::ranges::count(given, key, &Tensor::definition) == 0;
  };
  if (std::ranges::none_of(tensor::dependencies(given), is_missing)) return parameters;

  std::map<Key, Key> scheduled;
  const auto replaced = [&](const Tensor& tensor) {
    const auto found = scheduled.find(tensor.definition());
    return found == scheduled.end() ? tensor : Tensor(found->second, tensor.component());
  };
  const auto rule = [&](const Expr& e) {
    // The reference knows a failed range check only as a read that is out of range.
    if (scheduling::is_out_of_range(e)) {
      return compute("an index", {0}, [&](const Var&) { return cast(e->type, 0); })(0);
    }
    return e->op == ir::Op::read ? replaced(tensor::tensor_of(e))(e->args) : e;
  };
  for (const scheduling::Node& node : schedule.graph().stages) {
    tensor::Definition definition = node.definition;
    tensor::update_exprs(definition, [&](const Expr& e) { return ir::rewrite(e, rule); });
    scheduled[node.key] = std::make_shared<const tensor::Definition>(std::move(definition));
  }
  for (Parameter& parameter : parameters) parameter.tensor = replaced(parameter.tensor);
  return parameters;
}

}  // namespace warpfold::driver
