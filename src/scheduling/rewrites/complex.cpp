#include "scheduling/rewrites/complex.h"

#include <array>
#include <map>

#include "warpfold/error.h"

namespace warpfold::scheduling {
namespace {

using ir::Op;

constexpr std::array suffixes{"_real", "_imag"};

class Splitter {
 public:
  void split(ir::ProgramParameter& parameter, int alignment) {
    const DType type = parameter.type();
    if (!type.is_complex()) return;
    if (!parameter.buffer) {
      throw InputError("the scalar " + parameter.scalar.name() +
                       " is complex. Pass its parts, and join them with make_complex");
    }
    const ir::Buffer parts =
        ir::make_buffer({parameter.buffer->name, type.part(), {}, {}, alignment});
    buffers_[parameter.buffer] = {parts, parts};
    parameter.buffer = parts;
    parameter.complex = true;
  }

  void follow(ir::Buffer& buffer) const {
    if (buffers_.contains(buffer)) buffer = buffers_.at(buffer)[0];
  }

  void split(std::vector<ir::Buffer>& buffers) {
    for (const ir::Buffer& buffer : std::exchange(buffers, {})) {
      if (!buffer->type.is_complex()) buffers.push_back(buffer);
      for (int i = 0; i < 2 && buffer->type.is_complex(); ++i) {
        ir::BufferNode part = *buffer;
        part.name += suffixes[i];
        part.type = buffer->type.part();
        buffers.push_back(buffers_[buffer][i] = ir::make_buffer(std::move(part)));
      }
    }
  }

  ir::Block split(ir::Block block) {
    return ir::expand(std::move(block), [&](ir::Stmt stmt, ir::Block& out) {
      ir::update_exprs(stmt, [&](const Expr& e) { return paired(e); });
      if (const auto* let = stmt.as<ir::Let>(); let != nullptr && let->var->type.is_complex()) {
        for (int i = 0; i < 2; ++i)
          out.emplace_back(ir::Let{part(let->var, i), let->value->args[i]});
        return;
      }
      if (const auto* store = stmt.as<ir::Store>();
          store != nullptr && store->value->type.is_complex()) {
        return split(*store, out);
      }
      if (auto* stage = stmt.as<ir::PipelineStage>();
          stage != nullptr && buffers_.contains(stage->buffer)) {
        out.emplace_back(
            ir::PipelineStage{buffers_[stage->buffer][1], stage->iteration, stage->stages});
        follow(stage->buffer);
      }
      if (auto* collective = stmt.as<ir::Collective>()) split(*collective);
      if (auto* hint = stmt.as<ir::Prefetch>();
          hint != nullptr && buffers_.contains(hint->buffer)) {
        std::tie(hint->buffer, hint->index) = place(hint->buffer, hint->index, 0);
      }
      out.push_back(std::move(stmt));
    });
  }

 private:
  std::pair<ir::Buffer, Expr> place(const ir::Buffer& buffer, const Expr& index, int i) const {
    const std::array<ir::Buffer, 2>& parts = buffers_.at(buffer);
    return {parts[i], parts[0] == parts[1] ? index * 2 + i : index};
  }

  Var part(const Expr& variable, int i) {
    Var& known = variables_[variable][i];
    if (!known.defined()) known = Var(variable->name + suffixes[i], variable->type.part());
    return known;
  }

  // Part `i` of a complex node whose operands are pairs already.
  Expr part_of(const Expr& e, int i) {
    if (e->op == Op::variable) return part(e, i);
    if (e->op == Op::load) {
      const auto [buffer, index] = place(e->buffer, e->args[0], i);
      return ir::load(buffer, index, e->args[1]);
    }
    if (e->op == Op::select) {
      return ir::make(Op::select, {e->args[0], e->args[1]->args[i], e->args[2]->args[i]});
    }
    return e->args.at(i);
  }

  // `e` in real operations, under one Op::complex if it is complex itself.
  Expr paired(const Expr& e) {
    return ir::rewrite(e, [&](const Expr& node) {
      if (node->op == Op::real) return node->args[0]->args[0];
      if (node->op == Op::imag) return node->args[0]->args[1];
      return node->type.is_complex() ? make_complex(part_of(node, 0), part_of(node, 1)) : node;
    });
  }

  template <class T>
  std::vector<T> flattened(const std::vector<T>& values) {
    std::vector<T> parts;
    for (const T& value : values) {
      const Expr e = paired(value);
      for (const Expr& one : e->type.is_complex() ? e->args : Tuple{e}) parts.emplace_back(one);
    }
    return parts;
  }

  // Both parts are named first, as either may depend on what the other overwrites.
  void split(const ir::Store& store, ir::Block& out) {
    const Var value("value", store.value->type);
    for (int i = 0; i < 2; ++i) out.emplace_back(ir::Let{part(value, i), store.value->args[i]});
    for (int i = 0; i < 2; ++i) {
      ir::Store half = store;
      std::tie(half.buffer, half.index) = place(store.buffer, store.index, i);
      half.value = part(value, i);
      out.emplace_back(std::move(half));
    }
  }

  void split(ir::Collective& collective) {
    const ir::Combiner& whole = *collective.combiner;
    collective.combiner = std::make_shared<const ir::Combiner>(
        ir::Combiner{flattened(whole.earlier), flattened(whole.later), flattened(whole.result),
                     flattened(whole.identity), whole.symmetry});
    collective.values = flattened(collective.values);
    collective.totals = flattened(collective.totals);
    collective.prefixes = flattened(collective.prefixes);
  }

  std::map<ir::Buffer, std::array<ir::Buffer, 2>> buffers_;
  ir::ExprMap<std::array<Var, 2>> variables_;
};

}  // namespace

ir::Program split_complex(ir::Program program, int alignment) {
  Splitter splitter;
  for (ir::ProgramParameter& parameter : program.parameters) splitter.split(parameter, alignment);
  for (ir::ProgramParameter& parameter : program.parameters) splitter.follow(parameter.overwritten);
  splitter.split(program.temporaries);
  for (ir::Function& function : program.functions) {
    splitter.split(function.allocations);
    function.body = splitter.split(std::move(function.body));
  }
  return program;
}

}  // namespace warpfold::scheduling
