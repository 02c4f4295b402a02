#include "codegen/cuda/source.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <unordered_map>
#include <utility>
#include <vector>

#include "codegen/cuda/chunks.h"
#include "codegen/cuda/inline_assembly.h"
#include "codegen/cuda/spelling.h"
#include "codegen/nvidia/inline_ptx.h"
#include "codegen/nvidia/pipelining.h"
#include "warpfold/error.h"

namespace warpfold::codegen::cuda {
namespace {

using ir::Op;
using Form = Scalar::Form;
/// A vector is one scalar a lane: only memory accesses have vector instructions.
using Lanes = std::vector<Scalar>;

constexpr std::size_t longest_expression = 72;

const Scalar& lane_of(const Lanes& value, int lane) { return value[value.size() == 1 ? 0 : lane]; }

class KernelWriter {
 public:
  KernelWriter(const nvidia::Chip& chip, bool numbered) : chip_(chip), numbered_(numbered) {
    variables_[ir::thread_index(0)] = {{"(long long)threadIdx.x", Form::atom}};
    variables_[ir::block_index(0)] = {{"(long long)blockIdx.x", Form::atom}};
  }

  std::string write(const ir::Function& function, const ir::Signature& signature) {
    const std::set<ir::Buffer> early = nvidia::loaded_ahead(function);
    std::vector<std::string> parameters;
    for (const auto& [buffer, written, aliased] : signature.pointers) {
      buffers_[buffer] = fresh(buffer->name);
      const bool restricted = !aliased && !early.contains(buffer);
      parameters.push_back(fmt::format("\n    {}{}* {}{}", written ? "" : "const ",
                                       storage_name(buffer->type),
                                       restricted ? "__restrict__ " : "", buffers_[buffer]));
    }
    for (const Var& word : signature.words) parameters.push_back("\n    " + receive(word));
    for (const ir::Buffer& map : signature.maps) {
      const std::string name = fresh(map->name);
      parameters.push_back("\n    const __grid_constant__ wf_map " + name);
      buffers_[map] = name + ".bytes";
    }
    packed_ = packed_locals(function);
    const std::string shared = declare_buffers(function, signature.symbol);
    write(function.body);
    const std::string cluster =
        function.cluster > 1 ? fmt::format("__cluster_dims__({}, 1, 1) ", function.cluster) : "";
    return fmt::format("{}extern \"C\" __global__ void {}__launch_bounds__({}) {}({}) {{\n{}}}\n",
                       shared.empty() ? "" : shared + "\n", cluster, function.threads[0],
                       signature.symbol, fmt::join(parameters, ","), text_);
  }

 private:
  // Returns what goes before the kernel.
  std::string declare_buffers(const ir::Function& function, const std::string& symbol) {
    std::string shared;
    int dynamic_alignment = 0;
    for (std::size_t i = 0; i < function.allocations.size(); ++i) {
      const ir::Buffer& buffer = function.allocations[i];
      if (buffer->scope == ir::Scope::local) line(array(buffer, fresh(buffer->name)) + ";");
      if (buffer->scope != ir::Scope::shared) continue;
      std::string start = fmt::format("{}_shared{}", symbol, i);
      if (function.shared_offsets.empty()) {
        shared +=
            fmt::format("__shared__ __align__({}) {};\n", buffer->alignment, array(buffer, start));
      } else {
        dynamic_alignment = std::max(dynamic_alignment, buffer->alignment);
        start = fmt::format("({}*)({}_dynamic + {})", storage_name(buffer->type), symbol,
                            function.shared_offsets.at(buffer));
      }
      // Clang would give a vector that is cast from the array itself only an element's alignment.
      buffers_[buffer] = fresh(buffer->name);
      line(fmt::format("{}* const {} = {};", storage_name(buffer->type), buffers_[buffer], start));
    }
    if (dynamic_alignment == 0) return shared;
    return fmt::format("extern __shared__ __align__({}) unsigned char {}_dynamic[];\n",
                       dynamic_alignment, symbol);
  }

  // Lower case and a final number keep a name apart from keywords, macros and CUDA's own names.
  std::string fresh(std::string_view wish) {
    std::string stem;
    for (const char c : wish.substr(0, 32)) {
      const bool digit = c >= '0' && c <= '9';
      if (c >= 'A' && c <= 'Z') {
        stem += static_cast<char>(c - 'A' + 'a');
      } else if ((c >= 'a' && c <= 'z') || (digit && !stem.empty())) {
        stem += c;
      } else if (!stem.empty() && !stem.ends_with('_')) {
        stem += '_';
      }
    }
    if (stem.empty()) stem = "v";
    if (!stem.ends_with('_')) stem += '_';
    return stem + std::to_string(name_counts_[stem]++);
  }

  void line(std::string_view text) {
    if (numbered_ && statement_ > 0) text_ += fmt::format("#line {}\n", statement_);
    text_ += fmt::format("{:{}}{}\n", "", 2 * depth_, text);
  }

  Scalar define(DType type, const Scalar& value, std::string_view wish = "t") {
    if (value.form == Form::atom) return value;
    const std::string name = fresh(wish);
    line(fmt::format("const {} {} = {};", type_name(type), name, value.text));
    return {name, Form::atom};
  }

  Lanes define(DType type, Lanes value, std::string_view wish = "t") {
    for (Scalar& lane : value) lane = define(type, lane, wish);
    return value;
  }

  std::string array(const ir::Buffer& buffer, const std::string& name) {
    const auto size = ir::as_integer(buffer->size);
    if (!size)
      throw Error(fmt::format("the buffer {} needs a constant size on a GPU", buffer->name));
    buffers_[buffer] = name;
    const DType type = packed_.contains(buffer) ? u32 : buffer->type;
    const std::int64_t count = (*size * buffer->type.bytes() + type.bytes() - 1) / type.bytes();
    return fmt::format("{} {}[{}]", storage_name(type), name, std::max<std::int64_t>(count, 1));
  }

  // Declares a scalar parameter, which arrives in the low bits of 64.
  std::string receive(const Var& word) {
    const DType type = word->type;
    const Scalar bits{fresh(word.name()), Form::atom};
    Scalar value = bits;
    if (type.bits < 64) {
      const DType low{DType::Kind::uint, type.bits};
      value = define(type, spell_bitcast(type, low, spell_cast(low, i64, bits)), word.name());
    }
    variables_[word] = {value};
    return fmt::format("{} {}", type_name(type.bits < 64 ? i64 : type), bits.text);
  }

  void write(const ir::Block& block) {
    for (const ir::Stmt& stmt : block) {
      statement_ = ++statements_;
      uses_.clear();
      values_.clear();
      stored_ = stmt.as<ir::Store>() != nullptr ? stmt.as<ir::Store>()->buffer : nullptr;
      ir::for_each_expr(stmt, [&](const Expr& e) { count_uses(e); });
      std::visit([&](const auto& s) { write_statement(s); }, stmt);
    }
  }

  void write_nested(const ir::Block& block) {
    ++depth_;
    write(block);
    --depth_;
  }

  void write_statement(const ir::Let& let) {
    variables_[let.var] = define(let.var->type, value_of(let.value), let.var.name());
  }

  void write_statement(const ir::Store& store) {
    const DType type = store.buffer->type;
    const Lanes value = value_of(store.value);
    const Lanes predicate = value_of(store.predicate);
    const bool packed = packed_.contains(store.buffer);
    const bool streams = store.streaming && store.buffer->scope == ir::Scope::global;
    const std::vector<Chunk> chunks =
        packed ? words_of(type, store.index->lanes)
               : chunks_of(store.buffer, store.index, store.predicate, store.alignment);
    const std::string base = is_wide(store) ? base_of(store) : "";
    const bool needs_index = !packed && (base.empty() || chunks.back().words == 1);
    const Lanes index = needs_index ? value_of(store.index) : Lanes{};
    for (const Chunk& chunk : chunks) {
      const std::string data = pack(type, chunk, value);
      const std::string guard =
          ir::is_true(store.predicate) ? "" : "if (" + lane_of(predicate, chunk.first).text + ") ";
      if (!base.empty() && chunk.words > 1) {
        line(fmt::format("{}wf_store_{}<{}>({}, {});", guard, vector_name(chunk.word, chunk.words),
                         (split_address(store.index).second + chunk.first) * type.bytes(), base,
                         data));
        continue;
      }
      const std::string place = packed ? word_at(store.buffer, store.index, chunk.first)
                                       : place_of(store.buffer, chunk, index, "");
      line(streams ? fmt::format("{}__stcs(&{}, {});", guard, place, data)
                   : fmt::format("{}{} = {};", guard, place, data));
    }
  }

  // Whether a store goes through a "wf_store_" function.
  static bool is_wide(const ir::Store& store) {
    return store.buffer->scope == ir::Scope::global && !store.streaming &&
           chunks_of(store.buffer, store.index, store.predicate, store.alignment)[0].words > 1;
  }

  std::string base_of(const ir::Store& store) {
    if (const auto found = bases_.find(&store); found != bases_.end()) return found->second;
    const std::string offset = value_of(split_address(store.index).first)[0].bracketed();
    std::string name = fresh("base");
    line(fmt::format("void* const {} = {} + {};", name, buffers_.at(store.buffer), offset));
    return name;
  }

  // NVRTC shares no arithmetic between the inline PTX of sibling branches, so it goes before them.
  void name_bases_in(const ir::Block& block) {
    const auto must_stay = [&](const Expr& e) {
      return e->op == Op::load || e->op == Op::call || e->op == Op::trunc_div ||
             e->op == Op::trunc_mod || (e->op == Op::variable && !variables_.contains(e));
    };
    for (const ir::Stmt& stmt : block) {
      const auto* store = stmt.as<ir::Store>();
      if (store == nullptr || !is_wide(*store) || ir::contains(store->index, must_stay)) continue;
      count_uses(store->index);
      bases_.emplace(store, base_of(*store));
    }
  }

  void write_statement(const ir::For& loop) {
    const DType type = loop.var->type;
    const Scalar begin = value_of(loop.begin)[0];
    const Scalar end = define(type, value_of(loop.end)[0], "end");
    const std::string name = fresh(loop.var.name());
    variables_[loop.var] = {{name, Form::atom}};
    line(fmt::format("for ({0} {1} = {2}; {1} < {3}; ++{1}) {{", type_name(type), name, begin.text,
                     end.text));
    const int number = statement_;
    write_nested(loop.body);
    statement_ = number;
    line("}");
  }

  void write_statement(const ir::If& branch) {
    name_bases_in(branch.then_body);
    line(fmt::format("if ({}) {{", value_of(branch.condition)[0].text));
    write_nested(branch.then_body);
    if (!branch.else_body.empty()) {
      line("} else {");
      write_nested(branch.else_body);
    }
    line("}");
  }

  void write_statement(const ir::Prefetch& prefetch) {
    if (prefetch.buffer->scope != ir::Scope::global) return;
    line(fmt::format("wf_prefetch({} + {});", buffers_.at(prefetch.buffer),
                     value_of(prefetch.index)[0].bracketed()));
  }

  void write_statement(const ir::Call& call) {
    if (nvidia::is_ptx(call.name)) return void(write_ptx(call.name, call.args, {}, 0));
    Lanes args;
    for (const Expr& arg : call.args) args.push_back(value_of(arg)[0]);
    line(spell_call(call.name, args).text + ";");
  }

  // Returns the result, which has `lanes` of `type`.
  Lanes write_ptx(const std::string& name, const std::vector<Expr>& args, DType type, int lanes) {
    std::vector<Registers> operands;
    for (const Expr& arg : args) {
      Registers& own = operands.emplace_back(Registers{register_type(arg->type, arg->lanes)});
      const Lanes value = value_of(arg);
      for (int first = 0, count = lanes_in_register(arg->type); first < arg->lanes;
           first += count) {
        own.values.push_back(pack(arg->type, {first, count, own.type}, value));
      }
    }
    Registers result{register_type(type, lanes)};
    const int count = lanes_in_register(type);
    for (int i = 0; i < lanes / count; ++i) result.values.push_back(fresh("r"));
    for (const std::string& text : spell_ptx(name, result, operands)) line(text);
    Lanes value;
    for (int lane = 0; lane < lanes; ++lane) {
      const std::string& word = result.values[lane / count];
      value.push_back(count == 1 ? Scalar{word, Form::atom} : extract(type, word, lane % count));
    }
    return value;
  }

  Scalar address(const Expr& e) {
    const Expr& index = e->args[0];
    const std::string& buffer = buffers_.at(e->buffer);
    if (e->buffer->scope != ir::Scope::shared) {
      return {fmt::format("(unsigned long long)({} + {})", buffer, value_of(index)[0].bracketed()),
              Form::operand};
    }
    return {fmt::format("wf_shared_address({} + {})", buffer, value_of(index)[0].bracketed()),
            Form::operand};
  }

  template <class Abstract>
  void write_statement(const Abstract& /*stmt*/) {
    throw Error("the cuda back end has no collective or barrier: run the pass pipeline first");
  }

  void count_uses(const Expr& e) {
    if (uses_[e.node()]++ > 0) return;
    for (const Expr& arg : e->args) count_uses(arg);
  }

  // A node gets a name if it is shared or long, or is an exchange, which `?:` must not skip. So
  // does a vector load from the buffer being stored to, since a store writes its lanes in turn.
  Lanes value_of(const Expr& e) {
    if (const auto found = values_.find(e.node()); found != values_.end()) return found->second;
    Lanes value = translate(e);
    const bool named = (uses_[e.node()] > 1 && e->op != Op::constant && e->op != Op::ramp) ||
                       (e->op == Op::call && e->name.ends_with("_sync")) ||
                       (e->op == Op::load && e->lanes > 1 && e->buffer == stored_) ||
                       value[0].text.size() > longest_expression;
    return values_[e.node()] = named ? define(e->type, std::move(value)) : std::move(value);
  }

  Scalar atom_of(const Expr& e) {
    return e->op == Op::constant ? spell_constant(e) : define(e->type, value_of(e)[0]);
  }

  Lanes translate(const Expr& e) {
    switch (e->op) {
      case Op::constant: return {spell_constant(e)};
      case Op::variable: return variables_.at(e);
      case Op::load: return load(e);
      case Op::address: return {address(e)};
      case Op::broadcast: return Lanes(e->lanes, atom_of(e->args[0]));
      case Op::ramp: return ramp(e);
      default: break;
    }
    if (e->op == Op::call && nvidia::is_ptx(e->name))
      return write_ptx(e->name, e->args, e->type, e->lanes);
    if (e->op == Op::cast && e->type.is_float() && e->type.bits == 16 && e->lanes % 2 == 0 &&
        chip_.has_ampere_instructions()) {
      return convert_in_pairs(e->type, value_of(e->args[0]));
    }
    std::vector<Lanes> args;
    for (const Expr& arg : e->args) {
      args.push_back(repeats_operands(e->op) ? define(arg->type, value_of(arg)) : value_of(arg));
    }
    Lanes result;
    for (int lane = 0; lane < e->lanes; ++lane) {
      Lanes operands;
      for (const Lanes& arg : args) operands.push_back(lane_of(arg, lane));
      result.push_back(operate(e, operands));
    }
    return result;
  }

  static Scalar operate(const Expr& e, const Lanes& operands) {
    if (e->op == Op::call) return spell_call(e->name, operands);
    const DType type = e->args.at(0)->type;
    if (e->op == Op::cast) return spell_cast(e->type, type, operands[0]);
    if (e->op == Op::bitcast) return spell_bitcast(e->type, type, operands[0]);
    return spell(e->op, type, operands);
  }

  Lanes ramp(const Expr& e) {
    const DType type = e->type;
    const auto step = ir::as_integer(e->args[1]);
    const Scalar stride = atom_of(e->args[1]);
    Lanes lanes{atom_of(e->args[0])};
    for (int lane = 1; lane < e->lanes; ++lane) {
      if (const auto known = constant_lane(e, lane)) {
        lanes.push_back(spell_constant(ir::constant(type, *known)));
        continue;
      }
      const Scalar count = spell_constant(ir::constant(type, lane));
      const Scalar offset = step == 1 ? count : spell(Op::mul, type, Lanes{stride, count});
      lanes.push_back(spell(Op::add, type, Lanes{lanes[0], offset}));
    }
    return lanes;
  }

  Lanes convert_in_pairs(DType type, const Lanes& floats) {
    Lanes result;
    for (std::size_t i = 0; i < floats.size(); i += 2) {
      const Scalar pair = define(
          u32, spell_call("wf_to_" + type.name() + "x2", Lanes{floats[i + 1], floats[i]}), "pair");
      for (const int half : {0, 1}) result.push_back(extract(type, pair.text, half));
    }
    return result;
  }

  static Scalar extract(DType type, const std::string& word, int position) {
    const std::string shifted =
        position == 0 ? word : fmt::format("({} >> {})", word, position * type.bits);
    return {fmt::format("({}){}", storage_name(type), shifted), Form::operand, word};
  }

  std::string place_of(const ir::Buffer& buffer, const Chunk& chunk, const Lanes& index,
                       std::string_view qualifier) const {
    std::string element = fmt::format("{}[{}]", buffers_.at(buffer), index[chunk.first].text);
    if (chunk.lanes == 1) return element;
    return fmt::format("*({}{}*)&{}", qualifier, vector_name(chunk.word, chunk.words), element);
  }

  std::string word_at(const ir::Buffer& buffer, const Expr& index, int lane) const {
    return fmt::format("{}[{}]", buffers_.at(buffer),
                       *constant_lane(index, lane) / per_word(buffer->type));
  }

  Lanes load(const Expr& e) {
    Lanes result = packed_.contains(e->buffer) ? load_packed(e) : load_chunks(e);
    if (e->type.is_bool()) {
      for (Scalar& lane : result) lane = {lane.bracketed() + " != 0"};
    }
    return result;
  }

  Lanes load_packed(const Expr& e) const {
    Lanes result;
    for (int lane = 0; lane < e->lanes; ++lane) {
      result.push_back(extract(e->type, word_at(e->buffer, e->args[0], lane),
                               *constant_lane(e->args[0], lane) % per_word(e->type)));
    }
    return result;
  }

  Lanes load_chunks(const Expr& e) {
    const Lanes index = value_of(e->args[0]);
    const Lanes predicate = value_of(e->args[1]);
    Lanes result;
    for (const Chunk& chunk :
         chunks_of(e->buffer, e->args[0], e->args[1], static_cast<int>(e->integer))) {
      const std::string type = vector_name(chunk.word, chunk.words);
      Scalar data{place_of(e->buffer, chunk, index, "const "), Form::operand};
      if (!ir::is_true(e->args[1])) {
        data = {fmt::format("{} ? {} : {}", lane_of(predicate, chunk.first).bracketed(), data.text,
                            chunk.words == 1 ? "(" + type + ")0" : type + "{}")};
      }
      if (chunk.lanes == 1) {
        result.push_back(data);
        continue;
      }
      const std::string name = fresh(e->buffer->name);
      line(fmt::format("const {} {} = {};", type, name, data.text));
      const int packed = chunk.lanes_in_word();
      for (int lane = 0; lane < chunk.lanes; ++lane) {
        const std::string word = chunk.words == 1 ? name : name + "." + "xyzw"[lane / packed];
        result.push_back(packed == 1 ? Scalar{word, Form::atom}
                                     : extract(e->type, word, lane % packed));
      }
    }
    return result;
  }

  std::string pack(DType type, const Chunk& chunk, const Lanes& value) {
    const int packed = chunk.lanes_in_word();
    Lanes words;
    for (int first = chunk.first; first < chunk.first + chunk.lanes; first += packed) {
      if (packed == 1) {
        words.push_back(chunk.words == 1 ? value[first] : define(type, value[first]));
        continue;
      }
      // Lanes that are the parts of one word, in order, are that word.
      const std::string& whole = value[first].word;
      if (!whole.empty() && chunk.word == u32 &&
          std::ranges::all_of(std::views::iota(0, packed), [&](int i) {
            return value[first + i].text == extract(type, whole, i).text;
          })) {
        words.push_back({whole, Form::operand});
        continue;
      }
      std::vector<std::string> parts;
      for (int i = 0; i < packed; ++i) {
        parts.push_back(fmt::format(
            "(unsigned){}{}{}",
            type.is_signed() ? "(" + type_name({DType::Kind::uint, type.bits}) + ")" : "",
            value[first + i].bracketed(), i == 0 ? "" : fmt::format(" << {}", i * type.bits)));
      }
      words.push_back(
          define(chunk.word, Scalar{fmt::format("{}", fmt::join(parts, " | "))}, "word"));
    }
    if (chunk.words == 1) return words[0].text;
    return spell_call("make_" + vector_name(chunk.word, chunk.words), words).text;
  }

  const nvidia::Chip& chip_;
  bool numbered_;
  std::string text_;
  int depth_ = 1;
  int statements_ = 0;
  int statement_ = 0;
  std::map<std::string, int> name_counts_;
  std::map<ir::Buffer, std::string> buffers_;
  std::set<ir::Buffer> packed_;
  std::map<const ir::Store*, std::string> bases_;
  ir::ExprMap<Lanes> variables_;
  // Of the current statement.
  ir::Buffer stored_;
  std::unordered_map<const ir::Node*, int> uses_;
  std::unordered_map<const ir::Node*, Lanes> values_;
};

}  // namespace

std::string source_of(const ir::Program& program, const nvidia::Chip& chip, bool numbered) {
  std::string kernels;
  for (std::size_t i = 0; i < program.functions.size(); ++i) {
    if (i > 0) kernels += "\n";
    kernels +=
        KernelWriter(chip, numbered).write(program.functions[i], ir::signature_of(program, i));
  }
  return helpers_for(kernels) + kernels;
}

}  // namespace warpfold::codegen::cuda
