// Programs in the form that the passes leave, for tests of a GPU back end alone.
#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <string>
#include <vector>

#include "ir/target_info.h"
#include "ir/text.h"
#include "tests/support/full_run.h"

namespace warpfold::codegen::lowered {

/// Every expression that may have `type`, over a and b of that type.
inline std::vector<std::string> operations(DType type, const std::vector<DType>& types) {
  const std::string name = type.name();
  if (type.is_bool()) return {"a && b", "a || b", "a ^ b", "!a", "a == b", "select(a, b, true)"};
  if (type.is_float() && type.bits == 16) {
    return {"select(f32(a) < f32(b), a, " + name + "(1.5))", name + "(f32(a) * 3.0)",
            "bitcast(" + name + ", bitcast(u16, a) ^ bitcast(u16, b))"};
  }
  std::vector<std::string> list{"a + b", "a - b", "a * b", "-a", "min(a, b)", "max(a, b)"};
  for (const char* test : {"==", "!=", "<", "<="})
    list.push_back(fmt::format("{}(a {} b)", name, test));
  for (const Expr& limit : {lowest(type), highest(type)}) {
    list.push_back("select(a < b, a, " + ir::to_text(limit) + ")");
  }
  for (const DType other : types) {
    if (other == type || other.is_bool() || (other.is_float() && other.bits == 16)) continue;
    list.push_back(fmt::format("{}({}(a))", name, other.name()));
    if (other.bits == type.bits) {
      // The bits of a NaN's negation are not defined on NVIDIA's chips, so none is made.
      const std::string bits =
          other.is_float() ? "a & " + ir::to_text(ir::constant(type, (1LL << (type.bits - 2)) - 1))
                           : "a";
      list.push_back(fmt::format("bitcast({}, -bitcast({}, {}))", name, other.name(), bits));
    }
  }
  if (type.is_signed() || type.is_float()) list.emplace_back("abs(a)");
  if (type.is_integer()) {
    list.insert(list.end(), {"trunc_div(a, b)", "trunc_mod(a, b)", "a & b", "a | b", "a ^ b", "~a",
                             "a << (b & 7)", "a >> (b & 7)"});
    return list;
  }
  list.insert(list.end(), {"a / b", "min_number(a, b)", "max_number(a, b)", "floor(a)", "ceil(a)",
                           "round(a)", "fma(a, b, a)", "sqrt(a)", "exp(a)", "log(a)", "tanh(a)",
                           "erf(a)", "sin(a)", "cos(a)", "pow(a, b)", "a * -1e-40"});
  if (type == f32) list.insert(list.end(), {"fast_exp(a)", "fast_reciprocal(a)"});
  return list;
}

/// A kernel for each type, with every operation on `lanes` lanes and every form of access. Its
/// blocks have one thread, so a CPU runs it too.
inline std::string every_operation(const ir::TargetInfo& target, int lanes) {
  std::vector<DType> types{boolean, i8, u8, i16, u16, i32, u32, i64, u64, f16, f32};
  if (target.has_f64) types.push_back(f64);
  if (target.converts_bf16) types.push_back(bf16);
  const auto at = [&](std::size_t row, int stride = 1) {
    const std::string first = fmt::format("{} + block_x * {}", row * 1024, lanes * stride);
    return lanes == 1 ? first : fmt::format("ramp({}, {}, {})", first, stride, lanes);
  };
  std::string parameters;
  std::string kernels;
  for (const DType type : types) {
    const std::string t = type.name();
    const std::string aligned =
        fmt::format("align {}", std::min(16, (lanes & -lanes) * type.bytes()));
    parameters += fmt::format(
        "input x_{0}: {0}[4096] align 16\noutput y_{0}: {0}[65536] align 16\nscalar s_{0}: {0}\n",
        t);
    kernels += fmt::format(
        "kernel on_{0} grid(64) {{\n"
        "  let a = x_{0}[{1} if block_x < 50 {2}]\n"
        "  let b = select({3} < 60, x_{0}[{4} if {3} < 60], s_{0})\n"
        "  y_{0}[{4} if {3} < 70] = b\n"
        "  y_{0}[{5} if block_x < 40 {2} streaming] = a\n"
        "  prefetch x_{0}[block_x]\n",
        t, at(2), aligned, at(0), at(0, 2), at(1));
    std::size_t row = 2;
    for (const std::string& operation : operations(type, types)) {
      kernels += fmt::format("  y_{}[{} {}] = {}\n", t, at(row++), aligned, operation);
    }
    kernels += "}\n";
  }
  return parameters + kernels;
}

/// Every exchange between threads that the target has, among loops, branches and buffers.
inline std::string every_exchange(const ir::TargetInfo& target) {
  std::string text = R"(
input x: u32[n] output y: u32[n]
kernel exchanges threads(128) {
  shared s: u32[128] align 16
  local r: u32[4]
  let i = block_x * 128 + thread_x
  for k in 0..n {
    if k < thread_x { r[k & 3] = x[k] } else { s[thread_x] = x[k] }
  }
  barrier
  let v0 = s[127 - thread_x] + r[n & 3]
)";
  int count = 0;
  const auto chain = [&](DType type, const std::string& before, const std::string& after) {
    text += fmt::format("  let v{} = bitcast(u32, {}bitcast({}, v{}){})\n", count + 1, before,
                        type.name(), count, after);
    ++count;
  };
  for (const DType type : {i32, u32, f32, ir::index32}) {
    for (const char* shuffle : {"shuffle_xor(", "shuffle_up(", "shuffle_down("})
      chain(type, shuffle, ", 2)");
    chain(type, "shuffle_index(", ", i32(thread_x & 3))");
  }
  for (const auto& [op, type] : target.warp_reductions) {
    chain(type, fmt::format("warp_reduce({}, ", ir::op_name(op)), ")");
  }
  return text + fmt::format("  y[i] = v{}\n}}\n", count);
}

}  // namespace warpfold::codegen::lowered
