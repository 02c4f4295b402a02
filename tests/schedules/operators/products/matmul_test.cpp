// Ordinary products: shapes, types, views, epilogues and packed operands.

#include "tests/schedules/operators/products/products.h"

namespace warpfold::test {
namespace {

using testing::Each;
using testing::HasSubstr;

class Matmul : public ProductTest {};
class MatmulSweep : public ProductTest {};

TEST_P(Matmul, RaggedInEverySize) { verified({{67, 37}, {37, 70}}); }

TEST_P(Matmul, MatrixByVectorBothWays) {
  verified({{1, 75}, {75, 132}});
  verified({{19, 132}, {132}});
}

TEST_P(Matmul, EmptyOutputLaunchesNothing) {
  EXPECT_EQ(verified({{0, 5}, {5, 7}}).kernels, 0);
  EXPECT_EQ(verified({{3, 5}, {5, 0}}).kernels, 0);
}

TEST_P(Matmul, EmptyDepthGivesZeros) {
  EXPECT_EQ(verified({{9, 0}, {0, 7}}).outputs.at(0).values(), Values(63, 0));
}

TEST_P(MatmulSweep, Transposed) {
  verified({{20, 33}, {20, 24}, f32, true, false});
  verified({{33, 20}, {70, 20}, f32, false, true});
  verified({{21, 12}, {9, 21}, f32, true, true});
}

TEST_P(MatmulSweep, BatchesBroadcast) {
  verified({{2, 1, 7, 9}, {3, 9, 10}});
  verified({{3, 5, 12}, {12, 20}});
  verified({{6, 12}, {2, 12, 8}});
  verified({{7, 1, 40}, {40, 6}});
  verified({{2, 3, 12, 5}, {2, 1, 12, 6}, f32, true});
}

TEST_P(MatmulSweep, VectorsLoseTheirAxis) {
  EXPECT_EQ(verified({{301}, {301}}).outputs.at(0).shape(), Sizes{});
  EXPECT_EQ(verified({{3}, {3}}).outputs.at(0).shape(), Sizes{});
  EXPECT_EQ(verified({{9}, {2, 9, 35}}).outputs.at(0).shape(), (Sizes{2, 35}));
  EXPECT_EQ(verified({{2, 5, 3}, {3}}).outputs.at(0).shape(), (Sizes{2, 5}));
}

TEST_P(MatmulSweep, Skinny) {
  verified({{3, 70}, {70, 131}});
  verified({{4, 70}, {37, 70}, f32, false, true});
  verified({{37, 70}, {70, 2}});
  verified({{70, 37}, {70, 3}, f32, true});
  verified({{5, 2, 3}, {5, 3, 2}});
}

TEST_P(MatmulSweep, DeepSumsAreBlockedOrShared) {
  verified({{7, 1101}, {1101, 19}});
  EXPECT_EQ(verified({{1, 600}, {600, 260}}).kernels, 2);
}

TEST_P(MatmulSweep, SeveralBlocksEachWay) { verified({{263, 5}, {5, 290}}); }

TEST_P(MatmulSweep, Types) {
  for (const DType type : {f16, bf16, f64, i32, i64, i8}) verified({{11, 12}, {12, 20}, type});
}

TEST_P(MatmulSweep, HalvesAccumulateInF32) {
  const Array a = array({5, 4}, f16, [](auto i) { return i % 4 < 2 ? 40000 : -40000; });
  const Array b = array({4, 5}, f16, [](auto) { return 1; });
  const Operator op = ops::matmul({{5, 4}, {4, 5}, f16}, target);
  EXPECT_THAT(ran(op, {a, b}).outputs.at(0).values(), Each(0));
}

// The rows past the end are worked on too, and must not spill into the others.
TEST_P(MatmulSweep, InfinityStaysInItsRowAndColumn) {
  const Problem problem{{7, 9}, {9, 18}, f32, false, false, {7}};
  const Array a = array(problem.a, f32, [](auto i) { return i == 62 ? inf : 1; });
  const Array b = array(problem.b, f32, [](auto i) { return i == 161 ? nan : 2; });
  EXPECT_THAT(ran(ops::matmul(problem.factors(), target), {a, b}).outputs.at(0).values(),
              same_values(plain_product(problem, a, b)));
}

TEST_P(MatmulSweep, RunTimeSizesMeetEveryVariant) {
  const Var m("m");
  const Var k("k");
  const Var n("n");
  const Operator op = ops::matmul({{m, k}, {k, n}}, target);
  for (const Sizes& s : std::vector<Sizes>{{1, 8, 36},
                                           {3, 12, 20},
                                           {13, 12, 20},
                                           {7, 260, 5},
                                           {6, 7, 5},
                                           {7, 1030, 5},
                                           {5, 0, 3},
                                           {0, 4, 4}}) {
    const Problem problem{{s[0], s[1]}, {s[1], s[2]}};
    const Array a = whole_numbers(problem.a, f32, 1);
    const Array b = whole_numbers(problem.b, f32, 2);
    EXPECT_EQ(ran(op, {a, b}).outputs.at(0).values(), plain_product(problem, a, b))
        << problem.name();
  }
}

TEST_P(MatmulSweep, RunTimeBatchAndLength) {
  verified({{2, 3, 13, 8}, {2, 3, 13, 8}, f32, false, true, {2, 13}});
  verified({{2, 5, 8}, {8, 20}, f32, false, false, {2}});
}

TEST_P(MatmulSweep, StridedViews) {
  const Problem problem{{9, 12}, {12, 20}};
  const Array a = whole_numbers({12, 19}, f32, 1).slice(1, 1, 19, 2).permute({1, 0});
  const Array b = whole_numbers({12, 23}, f32, 2).slice(1, 3, 23).reverse(0);
  EXPECT_EQ(ran(ops::matmul(problem.factors(), target), {a, b}).outputs.at(0).values(),
            plain_product(problem, a, b));
}

TEST_P(MatmulSweep, EpilogueSeesTheLogicalIndex) {
  const Problem problem{{2, 7, 12}, {12, 21}};
  const Tensor bias = placeholder("bias", {21}, f32);
  const Tensor residual = placeholder("residual", {2, 7, 21}, f32);
  const ops::Epilogue epilogue{{bias, residual}, [&](const Expr& sum, const std::vector<Expr>& i) {
                                 return tanh((sum + bias(i[2])) / 16) + residual(i);
                               }};
  const std::vector<Array> inputs{whole_numbers(problem.a, f32, 1),
                                  whole_numbers(problem.b, f32, 2), whole_numbers({21}, f32, 3),
                                  whole_numbers({2, 7, 21}, f32, 4)};
  const Values sums = plain_product(problem, inputs[0], inputs[1]);
  const Values biases = inputs[2].values();
  const Values residuals = inputs[3].values();
  const Values expected = tabulate(std::ssize(sums), [&](auto i) {
    return std::tanh((sums[i] + biases[i % 21]) / 16) + residuals[i];
  });
  const CheckReport report = checked(ops::matmul(problem.factors(), target, epilogue), inputs);
  EXPECT_EQ(report.kernels, 1);
  EXPECT_THAT(report.outputs.at(0).values(),
              testing::Pointwise(testing::DoubleNear(1e-6), expected));
}

TEST_P(MatmulSweep, PackedOperandGivesTheSameProduct) {
  for (const Problem& problem : {Problem{{13, 20}, {37, 20}, f32, false, true, {13}},
                                 Problem{{1, 20}, {20, 70}, f32, false, false, {1}},
                                 Problem{{2, 6, 9}, {2, 9, 5}, f16}, Problem{{6, 40}, {40}}}) {
    const ops::Prepacked op = ops::prepacked_matmul(problem.factors(), target);
    const Array a = whole_numbers(problem.a, problem.type, 1);
    const Array b = whole_numbers(problem.b, problem.type, 2);
    const Array packed = ran(op.pack, {b}).outputs.at(0);
    EXPECT_EQ(ran(op.run, {a, packed}).outputs.at(0).values(), plain_product(problem, a, b))
        << problem.name();
  }
}

TEST_P(MatmulSweep, InvariantTargetGivesARowTheSameBitsInAnyBatch) {
  const Target invariant(target.name() + ",invariant");
  const Array a = array({9, 600}, f32, [](auto i) { return std::sin(i); });
  const Array b = array({8, 600}, f32, [](auto i) { return std::cos(i); });
  const auto first_row = [&](std::int64_t rows) {
    const Operator op = ops::matmul({{rows, 600}, {8, 600}, f32, false, true}, invariant);
    const CheckReport report =
        check(op, invariant, {a.slice(0, 0, rows), b}, {.assemble = false, .compare = false});
    return report.outputs.at(0).slice(0, 0, 1).values();
  };
  EXPECT_EQ(first_row(1), first_row(9));
}

TEST(Products, ShapesFollowNumPy) {
  const Var s("s");
  const Shape shape = ops::product_shape({{4, 1, s, 8}, {3, 6, 8}, f32, false, true});
  std::string text;
  for (const Expr& size : shape) text += size.to_string() + " ";
  EXPECT_EQ(text, "4 3 s 6 ");
}

TEST(Products, BadShapesAreNamed) {
  const auto refuses = [](const ops::Factors& factors, const std::string& text) {
    EXPECT_THAT([&] { ops::matmul(factors, "cpu"); },
                testing::ThrowsMessage<InputError>(HasSubstr(text)));
  };
  refuses({{2, 3}, {4, 5}}, "[2, 3] by [4, 5]: the sizes to sum over are 3 and 4");
  refuses({{2, 3, 4}, {5, 4, 3}}, "the batch sizes 2 and 5 differ");
  refuses({{}, {4}}, "a has no axes");
  refuses({{2, Var("k")}, {Var("k"), 2}}, "the same Var");
}

WARPFOLD_ON_TARGETS(Matmul, true);
WARPFOLD_ON_FEW_TARGETS(MatmulSweep);

}  // namespace
}  // namespace warpfold::test
