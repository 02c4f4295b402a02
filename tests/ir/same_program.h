// Compares programs field by field, without the printer, so that it can judge the round trip.
#pragma once

#include <algorithm>
#include <bit>
#include <map>
#include <set>

#include "ir/program.h"

namespace warpfold::ir {

/// Equal but for the identities of variables and buffers, which must pair off.
class SameProgram {
 public:
  bool operator()(const Program& a, const Program& b) {
    return a.name == b.name && same(a.parameters, b.parameters) &&
           same(a.assumptions, b.assumptions) && same(a.temporaries, b.temporaries) &&
           same(a.error_word, b.error_word) && same(a.functions, b.functions);
  }

 private:
  template <class T>
  bool same(const std::vector<T>& a, const std::vector<T>& b) {
    return std::ranges::equal(a, b, [&](const T& x, const T& y) { return same(x, y); });
  }

  // A definition pairs two variables afresh, since kernels and combiners may reuse one.
  bool bind(const Var& a, const Var& b) {
    variables_[a->integer] = b->integer;
    sources_[b->integer] = a->integer;
    return same(a, b);
  }
  bool bind(const std::vector<Var>& a, const std::vector<Var>& b) {
    return std::ranges::equal(a, b, [&](const Var& x, const Var& y) { return bind(x, y); });
  }

  bool same(const Expr& a, const Expr& b) {
    if (!a.defined() || !b.defined()) return a.defined() == b.defined();
    if (a->op != b->op || a->type != b->type || a->lanes != b->lanes || a->name != b->name) {
      return false;
    }
    if (a->op == Op::variable) {
      return variables_.emplace(a->integer, b->integer).first->second == b->integer &&
             sources_.emplace(b->integer, a->integer).first->second == a->integer;
    }
    if (!compared_.emplace(a.node(), b.node()).second) return true;
    return a->integer == b->integer &&
           std::bit_cast<std::uint64_t>(a->real) == std::bit_cast<std::uint64_t>(b->real) &&
           same(a->buffer, b->buffer) && same(a->args, b->args);
  }

  bool same(const Buffer& a, const Buffer& b) {
    if (!a || !b) return a == b;
    const auto [pair, is_new] = buffers_.emplace(b, a);
    if (!is_new) return pair->second == a;
    return a->name == b->name && a->type == b->type && a->scope == b->scope &&
           a->alignment == b->alignment && same(a->size, b->size) && a->swizzle == b->swizzle &&
           (!a->map || same(*a->map, *b->map));
  }
  bool same(const TensorMap& a, const TensorMap& b) {
    return same(a.source, b.source) && same(a.shape, b.shape) && same(a.strides, b.strides) &&
           a.box == b.box && a.swizzle_bytes == b.swizzle_bytes;
  }

  bool same(const ProgramParameter& a, const ProgramParameter& b) {
    return a.role == b.role && same(a.buffer, b.buffer) && same(a.shape, b.shape) &&
           same(a.strides, b.strides) && same(a.scalar, b.scalar) &&
           same(a.overwritten, b.overwritten);
  }
  bool same(const Function& a, const Function& b) {
    return a.name == b.name && a.threads == b.threads && same(a.grid[0], b.grid[0]) &&
           same(a.grid[1], b.grid[1]) && same(a.grid[2], b.grid[2]) &&
           same(a.allocations, b.allocations) && same(a.body, b.body) && a.cluster == b.cluster &&
           a.shared_offsets.size() == b.shared_offsets.size() &&
           std::ranges::all_of(b.shared_offsets, [&](const auto& placed) {
             return a.shared_offsets.at(buffers_.at(placed.first)) == placed.second;
           });
  }
  bool same(const Stmt& a, const Stmt& b) {
    return a.index() == b.index() &&
           std::visit([&]<class T>(const T& x) { return this->same(x, *b.as<T>()); }, a);
  }
  bool same(const Let& a, const Let& b) { return same(a.value, b.value) && bind(a.var, b.var); }
  bool same(const Store& a, const Store& b) {
    return same(a.buffer, b.buffer) && same(a.index, b.index) && same(a.value, b.value) &&
           same(a.predicate, b.predicate) && a.alignment == b.alignment &&
           a.streaming == b.streaming && a.ahead == b.ahead && a.async == b.async;
  }
  static bool same(const Commit& /*a*/, const Commit& /*b*/) { return true; }
  static bool same(const Wait& a, const Wait& b) {
    return a.what == b.what && a.pending == b.pending;
  }
  bool same(const TileCopy& a, const TileCopy& b) {
    return same(a.buffer, b.buffer) && same(a.index, b.index) && same(a.map, b.map) &&
           same(a.origin, b.origin) && a.boxes == b.boxes && same(a.signals, b.signals) &&
           same(a.slot, b.slot);
  }
  bool same(const TileWait& a, const TileWait& b) {
    return same(a.signals, b.signals) && same(a.slot, b.slot) && same(a.round, b.round);
  }
  bool same(const MatrixProduct& a, const MatrixProduct& b) {
    return same(a.sums, b.sums) && bind(a.row, b.row) && bind(a.column, b.column) &&
           bind(a.step, b.step) && a.rows == b.rows && a.columns == b.columns &&
           a.depth == b.depth && same(a.left, b.left) && same(a.right, b.right) &&
           a.lanes == b.lanes && a.left_in_lanes == b.left_in_lanes && a.async == b.async;
  }
  bool same(const For& a, const For& b) {
    return a.kind == b.kind && same(a.begin, b.begin) && same(a.end, b.end) && bind(a.var, b.var) &&
           same(a.body, b.body);
  }
  bool same(const If& a, const If& b) {
    return same(a.condition, b.condition) && same(a.then_body, b.then_body) &&
           same(a.else_body, b.else_body);
  }
  bool same(const Collective& a, const Collective& b) {
    const Combiner& f = *a.combiner;
    const Combiner& g = *b.combiner;
    return a.axes == b.axes && same(a.values, b.values) && f.symmetry == g.symmetry &&
           bind(f.earlier, g.earlier) && bind(f.later, g.later) && same(f.result, g.result) &&
           same(f.identity, g.identity) && bind(a.totals, b.totals) && bind(a.prefixes, b.prefixes);
  }
  static bool same(const Barrier& /*a*/, const Barrier& /*b*/) { return true; }
  bool same(const PipelineStage& a, const PipelineStage& b) {
    return same(a.buffer, b.buffer) && same(a.iteration, b.iteration) && a.stages == b.stages;
  }
  bool same(const Prefetch& a, const Prefetch& b) {
    return same(a.buffer, b.buffer) && same(a.index, b.index);
  }
  bool same(const Call& a, const Call& b) { return a.name == b.name && same(a.args, b.args); }

  std::map<std::int64_t, std::int64_t> variables_;
  std::map<std::int64_t, std::int64_t> sources_;
  std::map<Buffer, Buffer> buffers_;
  std::set<std::pair<const Node*, const Node*>> compared_;
};

}  // namespace warpfold::ir
