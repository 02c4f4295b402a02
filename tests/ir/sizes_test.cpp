// Arithmetic on sizes folds as it is built.
#include <gtest/gtest.h>

#include <limits>

#include "arith/fold.h"
#include "ir/expr.h"

namespace warpfold::ir {
namespace {

TEST(Sizes, ConstantsFoldToWhatTheSimplifierGives) {
  using Builder = Expr (*)(const Expr&, const Expr&);
  const std::vector<std::pair<Op, Builder>> builders{{Op::add, operator+ },
                                                      {Op::sub, operator- },
                                                       {Op::mul, operator* },
                                                        {Op::div, operator/ },
                                                         {Op::mod, operator% },
                                                          {Op::min, min},
                                                          {Op::max, max},
                                                          {Op::trunc_div, trunc_div},
                                                          {Op::trunc_mod, trunc_mod}};
  for (const auto& [op, build] : builders) {
    for (int a = -7; a <= 7; ++a) {
      for (int b = -3; b <= 3; ++b) {
        EXPECT_EQ(build(a, b).constant(), arith::fold(make(op, {a, b}))->integer)
            << op_name(op) << " of " << a << " and " << b;
      }
    }
  }
  EXPECT_EQ(ceil_div(-Expr(-7), 2).constant(), 4);
}

TEST(Sizes, AnOverflowStaysUnfolded) {
  const Expr most = std::numeric_limits<std::int64_t>::max();
  const Expr least = std::numeric_limits<std::int64_t>::min();
  for (const Expr& e : {most + 1, most * 2, least - 1, -least, least / -1}) {
    EXPECT_FALSE(e.constant()) << e.to_string();
  }
}

TEST(Sizes, ANeutralOperandIsDroppedFromIndicesAlone) {
  const Var n("n");
  for (const Expr& e : {n + 0, 0 + n, n - 0, n * 1, 1 * n, n / 1}) EXPECT_TRUE(equal(e, n));
  for (const Expr& e : {0 - n, 1 / n, n % 1}) EXPECT_FALSE(equal(e, n));
  EXPECT_EQ((Var("x", f32) + 0)->op, Op::add);
}

TEST(Sizes, AFoldedLiteralIsTypedAsBefore) {
  EXPECT_EQ((Var("byte", u8) + Expr(2) * 3).type(), u8);
  EXPECT_EQ((Var("byte", u8) + Expr(20) * 30).type(), i64);
  // The divisor is not rounded to a half, which could not hold it.
  const Expr mean = Var("total", f16) / (Expr(300) * 300);
  EXPECT_EQ(mean.type(), f16);
  EXPECT_EQ(cast(f32, mean).to_string(), "f32(total) / 90000.0");
}

}  // namespace
}  // namespace warpfold::ir
