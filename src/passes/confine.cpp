#include "passes/confine.h"

#include <map>

#include "arith/simplify.h"
#include "arith/statements.h"
#include "passes/passes.h"

namespace warpfold::passes {
namespace {

using ir::Op;

struct Span {
  Expr begin;
  Expr end;
};

Span span_of(const ir::ProgramParameter& parameter) {
  Expr count = 1;
  for (const Expr& size : parameter.shape) count = count * size;
  if (parameter.strides.empty()) return {0, count};
  Span span{0, 1};
  for (std::size_t d = 0; d < parameter.shape.size(); ++d) {
    const Expr reach = (parameter.shape[d] - 1) * parameter.strides[d];
    span = {span.begin + min(reach, 0), span.end + max(reach, 0)};
  }
  return {span.begin, select(count > 0, span.end, span.begin)};
}

Expr named(const Expr& value, ir::Block& out) {
  if (value->op == Op::constant || value->op == Op::variable) return value;
  if (value->op == Op::ramp) {
    return ir::with_args(value, {named(value->args[0], out), named(value->args[1], out)});
  }
  Var var = ir::variable("checked", value.type(), value->lanes);
  out.emplace_back(ir::Let{var, value});
  return var;
}

Expr first_lane(const Expr& index) { return index->op == Op::ramp ? index->args[0] : index; }

Expr last_lane(const Expr& index) {
  if (index->op != Op::ramp) return index;
  const Expr steps = ir::constant(index.type(), index->lanes - 1);
  return ir::make(Op::add, {index->args[0], ir::make(Op::mul, {index->args[1], steps})});
}

bool proves_inside(const Expr& index, const Expr& predicate, const Span& span, arith::Facts facts) {
  if (first_lane(index)->lanes != 1 || index->type != index_type) return false;
  if (predicate->lanes == 1) facts.assume(predicate);
  const auto inside = [&](const Expr& element) {
    return arith::proves(span.begin <= element, facts) && arith::proves(element < span.end, facts);
  };
  return inside(first_lane(index)) && inside(last_lane(index));
}

// The part of a stated alignment that is certain. A processor may fault on any more.
int proved_alignment(const ir::Buffer& buffer, const Expr& index, std::int64_t stated,
                     const arith::Facts& facts) {
  const Expr first = first_lane(index);
  const std::int64_t elements = stated / buffer->type.bytes();
  const bool proved = elements > 1 && stated <= buffer->alignment && first->lanes == 1 &&
                      arith::proves(first % elements == 0, facts);
  return proved ? static_cast<int>(stated) : 0;
}

void drop_doubtful_alignments(ir::Stmt& stmt, const arith::Facts& facts) {
  ir::update_exprs(stmt, [&](const Expr& root) {
    return ir::rewrite(root, [&](const Expr& e) {
      if (e->op != Op::load || e->integer == 0) return e;
      ir::Node load = *e.node();
      load.integer = proved_alignment(e->buffer, e->args[0], e->integer, facts);
      return ir::make(std::move(load));
    });
  });
  if (auto* store = stmt.as<ir::Store>()) {
    store->alignment = proved_alignment(store->buffer, store->index, store->alignment, facts);
  }
}

}  // namespace

void update_accesses(ir::Stmt& stmt,
                     const std::function<void(const ir::Buffer&, Expr&, Expr&)>& update) {
  ir::update_exprs(stmt, [&](const Expr& root) {
    return ir::rewrite(root, [&](const Expr& e) {
      if (e->op != Op::load) return e;
      std::vector<Expr> args = e->args;
      update(e->buffer, args[0], args[1]);
      return ir::with_args(e, std::move(args));
    });
  });
  if (auto* store = stmt.as<ir::Store>()) update(store->buffer, store->index, store->predicate);
}

OutOfRange confine(Expr& index, Expr& predicate, const Expr& begin, const Expr& end,
                   ir::Block& out) {
  const auto in_range = [&](const Expr& element) {
    const auto bound = [&](const Expr& value) { return ir::broadcast(value, element->lanes); };
    const Expr wide = cast(index_type, element);
    return ir::make(Op::bit_and,
                    {ir::make(Op::le, {bound(begin), wide}), ir::make(Op::lt, {wide, bound(end)})});
  };
  index = named(index, out);
  predicate = named(predicate, out);
  Expr element = index;
  if (index->op == Op::ramp && predicate->lanes == 1) {
    const Expr first = first_lane(index);
    element = ir::make(Op::select, {in_range(first), last_lane(index), first});
  }
  const Expr inside = in_range(element);
  const Expr wanted = ir::broadcast(predicate, element->lanes);
  predicate = ir::make(Op::bit_and, {wanted, inside});
  return {element, ir::make(Op::bit_and, {wanted, ir::make(Op::bit_not, {inside})})};
}

ir::Function confine_accesses(ir::Function function, const Context& context) {
  std::map<ir::Buffer, Span> parameters;
  for (const ir::ProgramParameter& parameter : context.program.parameters) {
    if (!parameter.buffer) continue;
    const auto [begin, end] = span_of(parameter);
    parameters[parameter.buffer] = parameter.complex ? Span{2 * begin, 2 * end} : Span{begin, end};
  }
  const auto rule = [&](ir::Stmt stmt, const arith::Facts& facts, ir::Block& out) {
    drop_doubtful_alignments(stmt, facts);
    update_accesses(stmt, [&](const ir::Buffer& buffer, Expr& index, Expr& predicate) {
      const Span span = parameters.contains(buffer)
                            ? parameters.at(buffer)
                            : Span{0, buffer->size.defined() ? buffer->size : 1};
      if (proves_inside(index, predicate, span, facts)) return;
      if (!context.error_word) {
        context.error_word = ir::make_buffer({.name = "error", .type = i32, .size = 1});
      }
      const Expr strays = confine(index, predicate, span.begin, span.end, out).happens;
      out.emplace_back(ir::Store{context.error_word, ir::broadcast(0, strays->lanes),
                                 ir::broadcast(ir::constant(i32, 1), strays->lanes), strays});
    });
    out.push_back(std::move(stmt));
  };
  function.body =
      arith::expand(std::move(function.body), arith::facts_of(context.program, function), rule);
  return function;
}

}  // namespace warpfold::passes
