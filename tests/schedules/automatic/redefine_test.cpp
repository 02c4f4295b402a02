// Giving a stage another formula, and what the automatic schedule builds on that.
#include "tests/support/on_targets.h"

namespace warpfold::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class Redefine : public testing::Test {
 protected:
  Tensor scaled(const Tensor& source, int factor) const {
    return compute("scaled", {4}, [&](Var i) { return source(i) * factor; });
  }

  const Tensor x = placeholder("x", {4}, i32);
  const Array values = Array::from_values({4}, i32, {1, 2, 3, 4});
  const Tensor y = scaled(x, 6);
  const Tensor z = scaled(y, -1);
  Schedule s{z};
};

TEST_F(Redefine, NewStagesJoinAndReadersKeepReadingTheTensor) {
  s.redefine(y, scaled(scaled(x, 2), 3));
  const CheckReport report = check({s, {x, z}}, "cpu", {values});
  EXPECT_TRUE(report.ok) << report.to_string();
  EXPECT_EQ(report.kernels, 3);
  EXPECT_EQ(report.outputs.at(0).values(), (Values{-6, -12, -18, -24}));
}

TEST_F(Redefine, CheckComparesWithTheFirstFormula) {
  s.redefine(y, scaled(x, 5));
  EXPECT_THAT(check({s, {x, z}}, "cpu", {values}).to_string(), HasSubstr("wrong_result"));
}

TEST_F(Redefine, AnotherInputMayTakeThePlaceOfOne) {
  const Tensor backwards = placeholder("backwards", {4}, i32);
  s.redefine(y, compute("y", {4}, [&](Var i) { return backwards(3 - i) * 6; }));
  const CheckReport report = check({s, {backwards, z}}, "cpu", {values});
  EXPECT_TRUE(report.ok) << report.to_string();
  EXPECT_EQ(report.error, 0);
  EXPECT_EQ(report.outputs.at(0).values(), (Values{-24, -18, -12, -6}));
}

TEST_F(Redefine, TheNewFormulaHasItsIndicesChecked) {
  s.redefine(y, compute("y", {4}, [&](Var i) { return x(x(i)); }));
  EXPECT_THAT(check({s, {x, z}}, "cpu", {values}).to_string(), HasSubstr("out_of_range"));
}

TEST_F(Redefine, RefusesWhatCannotStandInItsPlace) {
  const auto refuses = [&](const Tensor& tensor, const Tensor& other, const std::string& text) {
    EXPECT_THAT([&] { s.redefine(tensor, other); }, ThrowsMessage<ScheduleError>(HasSubstr(text)));
  };
  refuses(y, x, "is not a stage of the same shape and types");
  refuses(y, compute("short", {3}, [&](Var i) { return x(i); }), "the same shape");
  refuses(y, compute("real", {4}, [&](Var i) { return cast(f32, x(i)); }), "and types");
  refuses(y, scaled(z, -1), "depends on it");
  s[y].compute_at(s[z], s[z].axis(0));
  refuses(z, scaled(x, -6), "other stages are computed in its loops");
}

}  // namespace
}  // namespace warpfold::test
