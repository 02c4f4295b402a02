// Writes the declarations and statements of IR text.
#include <fmt/format.h>

#include <span>
#include <utility>

#include "ir/expr_printer.h"
#include "ir/syntax.h"
#include "ir/text.h"

namespace warpfold::ir {
namespace {

using syntax::list;
using syntax::Names;
using syntax::spell;
using syntax::without_broadcast;

// Names are given in order of appearance, so text is appended piece by piece, never in one call
// whose arguments C++ may evaluate in any order.
class Printer {
 public:
  std::string take() { return std::move(out_); }

  void head(const Stmt& stmt) {
    std::visit([this](const auto& alternative) { write(alternative); }, stmt);
  }

  void write(const Program& program) {
    out_ += fmt::format("warpfold ir {}\nprogram {}\n\n", syntax::version, spell(program.name));
    for (const ProgramParameter& parameter : program.parameters) write(parameter);
    for (const Expr& condition : program.assumptions) out_ += "assume " + text(condition) + "\n";
    for (const Buffer& buffer : program.temporaries) declare(scope_word(buffer), buffer);
    if (program.error_word) declare("error_word", program.error_word);
    for (const Function& function : program.functions) {
      out_ += '\n';
      write(function);
    }
  }

  void write(const Function& function) {
    std::span<const Expr> grid = function.grid;
    std::span<const int> threads = function.threads;
    while (grid.size() > 1 && equal(grid.back(), 1)) grid = grid.first(grid.size() - 1);
    while (threads.size() > 1 && threads.back() == 1) threads = threads.first(threads.size() - 1);
    out_ += fmt::format("kernel {} grid({}) threads({})", spell(function.name), texts(grid),
                        fmt::join(threads, ", "));
    out_ += function.cluster > 1 ? fmt::format(" cluster({}) {{\n", function.cluster) : " {\n";
    const std::size_t scope = names_.open_scope();
    for (const Buffer& buffer : function.allocations) {
      const auto placed = function.shared_offsets.find(buffer);
      declare("  " + scope_word(buffer), buffer,
              placed == function.shared_offsets.end() ? "" : fmt::format(" at {}", placed->second));
    }
    block(function.body, 1);
    names_.close_scope(scope);
    out_ += "}\n";
  }

 private:
  std::string text(const Expr& e, std::optional<DType> context = {}) {
    return syntax::expr_text(e, names_, context);
  }
  template <class Range>
  std::string texts(const Range& range) {
    return list(range, [&](const Expr& e) { return text(e); });
  }
  static std::string scope_word(const Buffer& buffer) {
    return std::string(syntax::scopes.at(static_cast<std::size_t>(buffer->scope)));
  }
  void alignment(const Buffer& buffer) {
    if (buffer->alignment != buffer->type.bytes()) {
      out_ += fmt::format(" align {}", buffer->alignment);
    }
  }

  void write(const ProgramParameter& parameter) {
    out_.append(syntax::roles.at(static_cast<std::size_t>(parameter.role))).append(" ");
    if (!parameter.buffer) {
      out_ += text(parameter.scalar) + ": " + parameter.scalar.type().name() + "\n";
      return;
    }
    out_ += names_(parameter.buffer) + ": " + parameter.type().name();
    out_ += "[" + texts(parameter.shape) + "]";
    if (!parameter.strides.empty()) out_ += " strides(" + texts(parameter.strides) + ")";
    alignment(parameter.buffer);
    if (parameter.overwritten) out_ += " overwrites " + names_(parameter.overwritten);
    out_ += '\n';
  }

  void declare(const std::string& word, const Buffer& buffer, const std::string& ending = "") {
    out_ += word + " " + names_(buffer) + ": ";
    if (buffer->map) return write(*buffer->map);
    out_ += buffer->type.name();
    if (buffer->size.defined()) out_ += "[" + text(buffer->size) + "]";
    alignment(buffer);
    if (const auto [row_bytes, rotates] = buffer->swizzle; row_bytes != 0) {
      out_ += fmt::format(" swizzle {}{}", row_bytes, rotates ? " rotating" : "");
    }
    out_ += ending + '\n';
  }

  void write(const TensorMap& map) {
    out_ += names_(map.source);
    out_ += "[" + texts(map.shape) + "]";
    out_ += " strides(" + texts(map.strides) + ")";
    out_ += fmt::format(" box({}) swizzle {}\n", fmt::join(map.box, ", "), map.swizzle_bytes);
  }

  void element(const Buffer& buffer, const Expr& index) {
    out_ += names_(buffer) + "[";
    out_ += text(index) + "]";
  }

  void block(const Block& body, std::size_t depth) {
    const std::string indent(2 * depth, ' ');
    const std::size_t scope = names_.open_scope();
    for (const Stmt& stmt : body) {
      const std::size_t head_scope = names_.open_scope();
      out_ += indent;
      head(stmt);
      const char* opening = " {\n";
      for (const Block* inner : bodies(stmt)) {
        const auto* branch = stmt.as<If>();
        if (branch != nullptr && inner == &branch->else_body && inner->empty()) continue;
        out_ += std::exchange(opening, " else {\n");
        block(*inner, depth + 1);
        out_ += indent + "}";
      }
      if (stmt.as<For>() != nullptr || stmt.as<MatrixProduct>() != nullptr)
        names_.close_scope(head_scope);
      out_ += '\n';
    }
    names_.close_scope(scope);
  }

  void write(const Let& let) {
    out_ += "let " + text(let.var) + " = ";
    out_ += text(let.value);
  }

  void write(const Store& store) {
    out_ += names_(store.buffer) + "[";
    out_ += text(store.index);
    if (!equal(store.predicate, true)) out_ += " if " + text(store.predicate);
    if (store.alignment != 0) out_ += fmt::format(" align {}", store.alignment);
    if (store.streaming) out_ += " streaming";
    if (store.ahead) out_ += " ahead";
    out_ += store.async ? " async] = " : "] = ";
    out_ += text(store.value.defined() ? without_broadcast(store.value) : store.value,
                 store.buffer->type);
  }

  void write(const For& loop) {
    if (loop.kind != LoopKind::serial) {
      out_.append(syntax::loop_kinds.at(static_cast<std::size_t>(loop.kind))).append(" ");
    }
    out_ += "for " + text(loop.var) + " in ";
    // The first bound that is no bare number gives the type.
    const bool typed_end = loop.end.defined() && loop.end->op != Op::constant;
    out_ += text(loop.begin, typed_end ? loop.end->type : index_type) + "..";
    out_ += text(loop.end, loop.var.type());
  }

  void write(const If& branch) { out_ += "if " + text(branch.condition); }

  void write(const Collective& collective) {
    const Combiner& combiner = *collective.combiner;
    const bool is_scan = !collective.prefixes.empty();
    out_ += "let " + (is_scan ? texts(collective.prefixes) + "; " : "");
    out_ += texts(collective.totals) + (is_scan ? " = scan(" : " = allreduce(");
    std::vector<Expr> axes;
    for (int d = 0; d < 3; ++d) {
      if (collective.axes.at(d)) axes.push_back(thread_index(d));
    }
    out_ += texts(collective.values) + ") over(" + texts(axes) + ") identity(";
    out_ += texts(combiner.identity) + ") ";
    out_ += syntax::symmetries.at(static_cast<std::size_t>(combiner.symmetry));
    const std::size_t scope = names_.open_scope();
    out_ += "(" + texts(combiner.earlier) + "; ";
    out_ += texts(combiner.later) + " -> ";
    out_ += texts(combiner.result) + ")";
    names_.close_scope(scope);
  }

  void write(const MatrixProduct& product) {
    const LaneLayout& lanes = product.lanes;
    out_ += "multiply " + names_(product.sums);
    out_ += " over(" + text(product.row) + fmt::format(": {}, ", product.rows);
    out_ += text(product.column) + fmt::format(": {}, ", product.columns);
    out_ += text(product.step) + fmt::format(": {})", product.depth);
    out_ +=
        fmt::format(" lanes({}, {}) each({}, {}){}{}{} += (", lanes.row_lanes, lanes.column_lanes,
                    lanes.rows_each, lanes.run, lanes.rows_first ? " rows_first" : "",
                    product.left_in_lanes ? " left_in_lanes" : "", product.async ? " async" : "");
    out_ += text(product.left, product.sums->type) + ") * (";
    out_ += text(product.right, product.sums->type) + ")";
  }

  void write(const Commit& /*commit*/) { out_ += "commit"; }

  void write(const Wait& wait) {
    out_ += fmt::format("wait {} {}", syntax::awaited.at(static_cast<std::size_t>(wait.what)),
                        wait.pending);
  }

  void write(const TileCopy& copy) {
    out_ += "copy " + names_(copy.map);
    out_ += "[" + texts(copy.origin) + fmt::format("] boxes {} to ", copy.boxes);
    element(copy.buffer, copy.index);
    out_ += " signal ";
    element(copy.signals, copy.slot);
  }

  void write(const TileWait& wait) {
    out_ += "wait signal ";
    element(wait.signals, wait.slot);
    out_ += " round " + text(wait.round);
  }

  void write(const Barrier& /*barrier*/) { out_ += "barrier"; }

  void write(const PipelineStage& stage) {
    out_ += "stage " + text(stage.iteration);
    out_ += fmt::format(" of {} in {}", stage.stages, names_(stage.buffer));
  }

  void write(const Prefetch& prefetch) {
    out_ += "prefetch ";
    element(prefetch.buffer, prefetch.index);
  }

  void write(const Call& call) { out_ += "@" + spell(call.name) + "(" + texts(call.args) + ")"; }

  Names names_;
  std::string out_;
};

}  // namespace

std::string to_text(const Expr& e) {
  Names names;
  return syntax::expr_text(e, names);
}

std::string to_text(const Stmt& stmt) {
  Printer printer;
  printer.head(stmt);
  return printer.take();
}

std::string to_text(const Function& function) {
  Printer printer;
  printer.write(function);
  return printer.take();
}

std::string to_text(const Program& program) {
  Printer printer;
  printer.write(program);
  return printer.take();
}

}  // namespace warpfold::ir
