#include "driver/planner.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <map>
#include <ranges>

#include "arith/simplify.h"
#include "arith/statements.h"
#include "runtime/driver.h"
#include "tensor/shapes.h"

namespace warpfold::driver {
namespace {

using ir::Op;
using runtime::Formula;
using Role = ir::ProgramParameter::Role;

constexpr int workspace_alignment = runtime::max_alignment;
constexpr std::size_t most_steps = 4096;

// The same value in the few operations that formulas have, or `e` itself.
Expr respelled(const Expr& e) {
  const auto number = [&](int i) { return cast(index_type, e->args[i]); };
  if (e->op == Op::le) return 1 - cast(index_type, number(1) < number(0));
  if (e->op == Op::ne) return 1 - cast(index_type, number(0) == number(1));
  if (e->op == Op::neg) return 0 - number(0);
  if (e->op == Op::abs) return max(number(0), 0 - number(0));
  if (e->type.is_bool()) {
    if (e->op == Op::bit_not) return 1 - number(0);
    if (e->op == Op::bit_and) return min(number(0), number(1));
    if (e->op == Op::bit_or) return max(number(0), number(1));
  }
  const std::int64_t mask = e->op == Op::bit_and ? ir::as_integer(e->args[1]).value_or(0) : 0;
  if (mask < 0 && std::has_single_bit(-static_cast<std::uint64_t>(mask))) {
    return number(0) - number(0) % -Expr(mask);
  }
  return e;
}

}  // namespace

Planner::Planner(const ir::Program& program)
    : program_(program),
      first_slots_{runtime::first_parameter_slot},
      dense_(slot_variable(runtime::dense_slot) == 1),
      alignment_(slot_variable(runtime::alignment_slot)),
      workspace_(slot_variable(runtime::workspace_slot)),
      error_(slot_variable(runtime::error_slot)) {
  slots_.emplace(ir::cpu_threads(), runtime::threads_slot);
  for (const auto& parameter : program.parameters) {
    first_slots_.push_back(first_slots_.back() + 1 + 2 * static_cast<int>(parameter.shape.size()));
  }
  for (const Role role : {Role::scalar, Role::input, Role::output}) {
    for (std::size_t i = 0; i < program.parameters.size(); ++i) {
      const ir::ProgramParameter& parameter = program.parameters[i];
      if (parameter.role != role) continue;
      int slot = first_slots_[i];
      if (role == Role::scalar) slots_.emplace(parameter.scalar, slot);
      for (const Expr& size : parameter.shape) {
        ++slot;
        if (size->op == Op::variable) slots_.emplace(size, slot);
      }
      for (const Var& stride : parameter.strides) slots_.emplace(stride, ++slot);
    }
  }
  // The slot speaks for all tensors at once, which asks too much where some name their strides.
  if (std::ranges::all_of(program.parameters, [](const auto& p) { return p.strides.empty(); }))
    return;
  dense_ = true;
  for (std::size_t i = 0; i < program.parameters.size(); ++i) {
    const ir::ProgramParameter& parameter = program.parameters[i];
    if (!parameter.strides.empty()) continue;
    const int rank = static_cast<int>(parameter.shape.size());
    Expr count = 1;
    Expr packed = true;
    for (int d = rank - 1; d >= 0; --d) {
      const Expr size = slot_variable(first_slots_[i] + 1 + d);
      packed = packed && (size == 1 || slot_variable(first_slots_[i] + 1 + rank + d) == count);
      count = count * size;
    }
    dense_ = dense_ && (packed || count == 0);
  }
}

Expr Planner::slot_variable(int slot) { return slots_.emplace(Var("slot"), slot).first->first; }

void Planner::append(const Expr& e, Formula& out) const {
  static const std::map<Op, Formula::Op> operations{
      {Op::add, Formula::Op::add},      {Op::sub, Formula::Op::sub}, {Op::mul, Formula::Op::mul},
      {Op::div, Formula::Op::div},      {Op::mod, Formula::Op::mod}, {Op::min, Formula::Op::min},
      {Op::max, Formula::Op::max},      {Op::eq, Formula::Op::eq},   {Op::lt, Formula::Op::lt},
      {Op::select, Formula::Op::select}};
  const bool exact = e->type.is_index() || e->type.is_bool() || e->type == i64;
  if (const auto value = ir::as_integer(e)) {
    out.steps.push_back({Formula::Op::constant, *value});
  } else if (slots_.contains(e) && !e->type.is_float()) {
    out.steps.push_back({Formula::Op::slot, slots_.at(e)});
  } else if (e->op == Op::address) {
    const auto owner =
        std::ranges::find(program_.parameters, e->buffer, &ir::ProgramParameter::buffer);
    out.steps.push_back({Formula::Op::slot, first_slots_.at(owner - program_.parameters.begin())});
  } else if (e->op == Op::cast && exact && !e->type.is_bool()) {
    append(e->args[0], out);
  } else if (exact && operations.contains(e->op) && out.steps.size() < most_steps) {
    for (const Expr& arg : e->args) append(arg, out);
    out.steps.push_back({operations.at(e->op)});
  } else if (const Expr other = exact ? respelled(e) : e; other.node() != e.node()) {
    append(other, out);
  } else {
    throw InputError(fmt::format(
        "{} cannot be part of a size or an assumption. Those use the parameters' sizes and integer "
        "scalars, with + - * / %, min, max, comparisons and select",
        e.to_string()));
  }
}

Formula Planner::formula(const Expr& e) const {
  Formula out;
  append(e, out);
  return out;
}

runtime::Plan Planner::signature() const {
  runtime::Plan plan{.name = program_.name, .slots = first_slots_.back()};
  for (std::size_t i = 0; i < program_.parameters.size(); ++i) {
    const ir::ProgramParameter& parameter = program_.parameters[i];
    const bool scalar = parameter.role == Role::scalar;
    runtime::PlanParameter& entry = plan.parameters.emplace_back();
    entry.name = scalar ? parameter.scalar.name() : parameter.buffer->name;
    entry.role = static_cast<runtime::PlanParameter::Role>(parameter.role);
    entry.type = parameter.type();
    entry.slot = first_slots_[i];
    for (int input = 0; parameter.overwritten && input < static_cast<int>(i); ++input) {
      if (program_.parameters[input].buffer == parameter.overwritten) entry.overwritten = input;
    }
    for (const Expr& size : parameter.shape) entry.shape.push_back(formula(size));
    entry.shape_text = tensor::text_of(parameter.shape);
  }
  return plan;
}

runtime::PlanVariant Planner::variant() const {
  Expr guard = true;
  std::vector<std::string> needs;
  const auto need = [&](const Expr& condition, std::string text) {
    guard = arith::both(guard, condition);
    needs.push_back(std::move(text));
  };
  // An axis with one element has any stride that a program may ask for.
  ir::ExprMap<Expr> lengths;
  for (const ir::ProgramParameter& parameter : program_.parameters) {
    for (std::size_t d = 0; d < parameter.strides.size(); ++d) {
      lengths[parameter.strides[d]] = parameter.shape[d];
    }
  }
  for (const Expr& condition : program_.assumptions) {
    const bool of_stride = condition->op == Op::eq && lengths.contains(condition->args[0]);
    need(of_stride ? condition || lengths[condition->args[0]] <= 1 : condition,
         condition.to_string());
  }
  bool dense = false;
  int alignment = 1;
  for (const ir::ProgramParameter& parameter : program_.parameters) {
    if (!parameter.buffer) continue;
    dense = dense || parameter.strides.size() != parameter.shape.size();
    if (parameter.buffer->alignment > parameter.buffer->type.bytes()) {
      alignment = std::max(alignment, parameter.buffer->alignment);
    }
  }
  if (dense) need(dense_, "row-major tensors with no gaps");
  if (alignment > 1) {
    need(alignment_ > alignment - 1, fmt::format("addresses aligned to {} bytes", alignment));
  }
  return {formula(guard), fmt::format("{}", fmt::join(needs, " and "))};
}

runtime::Code Planner::code() const {
  runtime::Code code{.sets_error = program_.error_word != nullptr};
  std::map<ir::Buffer, Formula> addresses{{program_.error_word, formula(error_)}};
  for (std::size_t i = 0; i < program_.parameters.size(); ++i) {
    if (const ir::Buffer& buffer = program_.parameters[i].buffer) {
      addresses[buffer] = {{{Formula::Op::slot, first_slots_[i]}}};
    }
  }
  const arith::Facts facts = arith::facts_of(program_);
  const auto short_formula = [&](const Expr& e) { return formula(arith::simplify(e, facts)); };
  Expr used = 0;
  for (const ir::Buffer& buffer : program_.temporaries) {
    const Expr bytes = max(buffer->size, 0) * buffer->type.bytes();
    code.temporaries.push_back({buffer->name, short_formula(used), short_formula(bytes)});
    addresses[buffer] = short_formula(workspace_ + used);
    used =
        arith::simplify(used + ceil_div(bytes, workspace_alignment) * workspace_alignment, facts);
  }
  code.workspace_bytes = formula(used);

  for (std::size_t i = 0; i < program_.functions.size(); ++i) {
    const ir::Function& function = program_.functions[i];
    const ir::Signature signature = ir::signature_of(program_, i);
    runtime::Launch& launch = code.launches.emplace_back(runtime::Launch{
        signature.symbol, formula(function.grid[0]), function.threads[0],
        short_formula(ir::scratch_offsets(function).back() + function.placed_bytes())});
    for (const auto& pointer : signature.pointers)
      launch.pointers.push_back(addresses.at(pointer.buffer));
    for (const Var& word : signature.words)
      launch.words.push_back({{{Formula::Op::slot, slots_.at(word)}}});
    for (const ir::Buffer& buffer : signature.maps) {
      const ir::TensorMap& given = *buffer->map;
      const int bytes = given.source->type.bytes();
      runtime::TensorMap& map =
          launch.maps.emplace_back(runtime::TensorMap{.address = addresses.at(given.source),
                                                      .element_bytes = bytes,
                                                      .box = {given.box.rbegin(), given.box.rend()},
                                                      .swizzle_bytes = given.swizzle_bytes});
      for (const Expr& size : std::views::reverse(given.shape)) map.shape.push_back(formula(size));
      for (const Expr& stride : std::views::reverse(given.strides)) {
        map.strides.push_back(short_formula(stride * bytes));
      }
    }
  }
  return code;
}

}  // namespace warpfold::driver
