// Runs every operation on a GPU target and on the CPU, and compares the results.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "tests/codegen/lowered_programs.h"
#include "warpfold/compile.h"

namespace warpfold::codegen::lowered {

/// Random values, among which the awkward ones of the type often meet each other.
inline Array awkward_values(DType type, std::int64_t count, std::mt19937_64& random) {
  constexpr double inf = std::numeric_limits<double>::infinity();
  const std::vector<double> awkward{0, -0.0, 1, -1, 2.5, -3.5, 1e20, inf, -inf, std::nan("")};
  std::vector<double> values(count);
  for (double& value : values) {
    const double scale =
        type.is_float() ? 10 : std::ldexp(1, static_cast<int>(random() % type.bits));
    value = random() % 2 == 0 ? awkward[random() % awkward.size()]
                              : std::normal_distribution<double>(0, scale)(random);
  }
  return Array::from_values({count}, type, values);
}

inline void expect_same_values(const Array& found, const Array& expected, const std::string& name) {
  const DType type = expected.type();
  if (!type.is_float()) {
    const Array host = found.to({});
    const auto* const first = host.data<std::byte>();
    const auto* const last = first + host.size() * type.bytes();
    const auto i =
        (std::mismatch(first, last, expected.data<std::byte>()).first - first) / type.bytes();
    ASSERT_EQ(i, host.size()) << name << "[" << i << "] is " << host.values()[i] << ", not "
                              << expected.values()[i];
    return;
  }
  const double relative = type == f64 ? 1e-14 : 2e-5;
  const std::vector<double> a = found.values();
  const std::vector<double> b = expected.values();
  for (std::size_t i = 0; i < a.size(); ++i) {
    const bool same =
        a[i] == b[i] || (std::isnan(a[i]) && std::isnan(b[i])) ||
        (std::isfinite(b[i]) && std::abs(a[i] - b[i]) <= relative * std::abs(b[i]) + 1e-37);
    ASSERT_TRUE(same) << name << "[" << i << "] is " << a[i] << ", not " << b[i];
  }
}

/// Runs in the emulator if `device` is the CPU.
inline void expect_every_operation_as_on_cpu(const Target& target, int lanes, Device device = {}) {
  if (!backend_status().front().built) GTEST_SKIP() << "the cpu back end is not in this build";
  const std::string text = "warpfold ir 1\n" + every_operation(target.info(), lanes);
  const ir::Program program = ir::parse_program(text);
  const auto run = [&](const Kernel& kernel, Device where) {
    std::mt19937_64 random(lanes);  // NOLINT(bugprone-random-generator-seed)
    std::vector<Array> arrays(program.parameters.size());
    std::vector<Argument> arguments;
    for (const ir::ProgramParameter& parameter : program.parameters) {
      if (!parameter.buffer) {
        arguments.emplace_back(1);
        continue;
      }
      Array& array = arrays[arguments.size()];
      array = awkward_values(parameter.buffer->type, parameter.shape[0]->integer, random).to(where);
      arguments.emplace_back(array);
    }
    kernel.run(arguments);
    return arrays;
  };
  const Operator op = Operator::from_ir(text);
  const auto expected = run(compile(op, "cpu"), {});
  const auto found = run(compile(op, target, {.emulate = device == Device{}}), device);
  for (std::size_t i = 0; i < found.size(); ++i) {
    const ir::ProgramParameter& parameter = program.parameters[i];
    if (parameter.role != ir::ProgramParameter::Role::output) continue;
    expect_same_values(found[i], expected[i], parameter.buffer->name);
  }
}

}  // namespace warpfold::codegen::lowered
