#include "tensor/gradients/adjoints.h"

namespace warpfold::tensor::autodiff {

bool Adjoints::wants(const Expr& leaf) const {
  return leaf->op == ir::Op::read && wanted_.contains(tensor_of(leaf).definition().get());
}

Terms Adjoints::at(const Tensor& tensor, const Index& index) const {
  const auto found = adjoints_.find({tensor.definition().get(), tensor.component()});
  if (found == adjoints_.end()) return {};
  ir::ExprMap<Expr> there;
  for (std::size_t d = 0; d < index.size(); ++d) there[found->second.element[d].var] = index[d];
  return substituted(found->second.terms, there);
}

Terms Adjoints::add(const Expr& read, const Terms& terms, const Axes& domain) {
  const Tensor tensor = tensor_of(read);
  Adjoint& adjoint = adjoints_[{tensor.definition().get(), tensor.component()}];
  for (std::size_t d = adjoint.element.size(); d < tensor.shape().size(); ++d) {
    adjoint.element.push_back({Var("element"), tensor.shape()[d]});
  }
  const Result result{"d_" + tensor.name(), adjoint.element, working_type(tensor.type())};
  const Inversion inversion = invert(read->args, adjoint.element, domain, terms);
  Terms added = inversion.destinations.empty()
                    ? builder_.sum(result, inversion.summed, inversion.terms)
                    : builder_.scatter(result, inversion);
  // A tensor with very many readers would otherwise get one very deep expression.
  constexpr std::size_t most_pending_terms = 64;
  if (adjoint.terms.size() > most_pending_terms) {
    adjoint.terms = builder_.store(result, adjoint.terms);
  }
  add_terms(adjoint.terms, added);
  return added;
}

void Adjoints::add(const Formula& formula, const Terms& seed, const Axes& domain) {
  const auto is_wanted = [&](const Expr& leaf) { return wants(leaf); };
  for (const auto& [read, terms] : chain_rule(formula, seed, is_wanted)) add(read, terms, domain);
}

}  // namespace warpfold::tensor::autodiff
