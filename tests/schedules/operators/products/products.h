// Products worked out with plain loops, and a fixture that holds kernels to them.
#pragma once

#include <functional>
#include <map>
#include <random>

#include "tests/support/on_targets.h"
#include "warpfold/ops/products.h"

namespace warpfold::test {

using Sizes = std::vector<std::int64_t>;

struct Problem {
  Sizes a;
  Sizes b;
  DType type = f32;
  bool transpose_a = false;
  bool transpose_b = false;
  Sizes run_time;  ///< The sizes with these values are known only when the kernel runs.

  ops::Factors factors() const {
    std::map<std::int64_t, Expr> variables;
    for (const std::int64_t size : run_time) variables[size] = Var("n" + std::to_string(size));
    const auto shape = [&](const Sizes& sizes) {
      Shape result;
      for (const std::int64_t n : sizes) result.push_back(variables.contains(n) ? variables[n] : n);
      return result;
    };
    return {shape(a), shape(b), type, transpose_a, transpose_b};
  }

  std::string name() const {
    return testing::PrintToString(a) + (transpose_a ? "' " : " ") + testing::PrintToString(b) +
           (transpose_b ? "' " : " ") + type.name() + " " + testing::PrintToString(run_time);
  }
};

/// Small whole numbers, whose sums are exact in any order and often tie.
inline Array whole_numbers(const Sizes& shape, DType type, int seed, int low = -3, int high = 3) {
  std::mt19937 random(seed);
  return array(shape, type,
               [&](auto) { return low + static_cast<int>(random() % (high - low + 1)); });
}

/// Calls `term(element, k, in_a, in_b)` with flat indices, for each term of each element in order.
/// Returns the number of elements.
template <class Term>
std::int64_t for_each_term(const Problem& problem, const Term& term) {
  Sizes a = problem.a;
  Sizes b = problem.b;
  const bool a_flipped = problem.transpose_a && a.size() > 1;
  const bool b_flipped = problem.transpose_b && b.size() > 1;
  if (a.size() == 1) a.insert(a.begin(), 1);
  if (b.size() == 1) b.push_back(1);
  const std::size_t rank = std::max(a.size(), b.size());
  for (Sizes* shape : {&a, &b}) shape->insert(shape->begin(), rank - shape->size(), 1);
  const std::int64_t m = a[rank - (a_flipped ? 1 : 2)];
  const std::int64_t depth = a[rank - (a_flipped ? 2 : 1)];
  const std::int64_t n = b[rank - (b_flipped ? 2 : 1)];

  std::vector<std::pair<std::int64_t, std::int64_t>> matrices{{0, 0}};
  for (std::size_t d = 0; d + 2 < rank; ++d) {
    for (const auto& [p, q] : std::exchange(matrices, {})) {
      for (std::int64_t i = 0; i < (a[d] == 1 ? b[d] : a[d]); ++i) {
        matrices.emplace_back(p * a[d] + i % a[d], q * b[d] + i % b[d]);
      }
    }
  }
  std::int64_t element = 0;
  for (const auto& [p, q] : matrices) {
    for (std::int64_t ij = 0; ij < m * n; ++ij, ++element) {
      for (std::int64_t k = 0, i = ij / n, j = ij % n; k < depth; ++k) {
        term(element, k, p * m * depth + (a_flipped ? k * m + i : i * depth + k),
             q * n * depth + (b_flipped ? j * depth + k : k * n + j));
      }
    }
  }
  return element;
}

inline std::int64_t elements_of(const Problem& problem) {
  return for_each_term(problem, [](auto...) {});
}

inline Values plain_product(const Problem& problem, const Array& a, const Array& b) {
  const Values x = a.values();
  const Values y = b.values();
  Values sums(elements_of(problem));
  for_each_term(problem, [&](auto element, auto, auto i, auto j) { sums[element] += x[i] * y[j]; });
  return sums;
}

inline Values rounded(const Values& values, DType type) {
  return Array::from_values({std::ssize(values)}, type, values).values();
}

class ProductTest : public OnTarget {
 protected:
  /// The tests bring their own results, so the slow reference is left out.
  CheckReport ran(const Operator& op, const std::vector<Array>& inputs,
                  bool assemble = false) const {
    return checked(op, inputs, {.assemble = assemble, .compare = false});
  }

  CheckReport verified(const Problem& problem, bool assemble = false) const {
    SCOPED_TRACE(problem.name());
    const Array a = whole_numbers(problem.a, problem.type, 1);
    const Array b = whole_numbers(problem.b, problem.type, 2);
    CheckReport report = ran(ops::matmul(problem.factors(), target), {a, b}, assemble);
    EXPECT_TRUE(report.outputs.at(0).values() ==
                rounded(plain_product(problem, a, b), problem.type));
    return report;
  }
};

/// For sweeps that depend on the schedule more than on the back end: the CPU and one GPU, or in a
/// full run one GPU of each warp size.
inline std::vector<std::string> few_targets() {
  std::map<int, std::string> by_warp;
  for (const std::string& name : target_names()) by_warp[Target(name).warp_size()] = name;
  std::vector<std::string> names;
  for (const auto& [warp, name] : by_warp) {
    if (warp == 1 || warp == by_warp.rbegin()->first || is_full_run()) names.push_back(name);
  }
  return names;
}

}  // namespace warpfold::test

#define WARPFOLD_ON_FEW_TARGETS(Suite)                                                  \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::ValuesIn(warpfold::test::few_targets()), \
                           warpfold::test::test_name)
