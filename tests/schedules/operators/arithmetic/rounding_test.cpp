// Each operation rounds as it is written, unless the target has math=fast.
#include <warpfold/ops.h>

#include "tests/schedules/operators/arithmetic/calls.h"

namespace warpfold::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

TEST(TargetOptions, ComeInAnyOrderAndCase) {
  const std::string cpu = Target("cpu").name();
  EXPECT_EQ(Target("cpu").math(), Math::strict);
  EXPECT_EQ(Target("cpu,math=strict").name(), cpu);
  for (const char* text : {"cpu,math=fast,invariant", "CPU, invariant, warp=1, MATH=Fast"}) {
    const Target target(Target(text).name());
    EXPECT_EQ(target.name(), cpu + ",invariant,math=fast");
    EXPECT_EQ(target.math(), Math::fast);
    EXPECT_TRUE(target.is_batch_invariant());
  }
  for (const char* text : {"cpu,math=f16", "cpu,math=", "cpu,math", "cpu,fast", "cpu,",
                           "cpu,math=fast,math=strict", "cpu,invariant=1"}) {
    EXPECT_THAT([&] { Target{text}; },
                testing::ThrowsMessage<InputError>(HasSubstr("[,math=strict|fast|tf32|bf16]")))
        << text;
  }
}

TEST(TargetOptions, AChipMayBeWrittenAsItsVendorPrintsIt) {
  for (const Target& target : representative_targets()) {
    std::string loud = target.name();
    std::ranges::transform(loud, loud.begin(), [](unsigned char c) { return std::toupper(c); });
    EXPECT_EQ(Target(loud).name(), target.name());
    if (target.name() != "rocm:gfx942") continue;
    EXPECT_EQ(Target("rocm:gfx942:sramecc+:xnack-").name(), "rocm:gfx942");
    EXPECT_EQ(Target("rocm:gfx942:xnack+,math=fast").name(), "rocm:gfx942,math=fast");
    EXPECT_THROW(Target("rocm:gfx942:turbo+"), InputError);
  }
}

using Rounding = Calling;

Operator less_itself(DType type, const Target& target) {
  const Tensor a = placeholder("a", {37}, type);
  const Tensor b = placeholder("b", {37}, type);
  const Tensor y = compute("y", {37}, [&](Var i) { return a(i) * b(i) - a(i) * b(i); });
  return auto_schedule({a, b, y}, target);
}

TEST_P(Rounding, AProductLessItselfIsZero) {
  for (const DType type : {f32, f64}) {
    const std::vector<Array> inputs{all_of({37}, 3000.3, type), all_of({37}, 7000.7, type)};
    EXPECT_THAT(compiled(less_itself(type, target))(inputs)[0].values(), Each(0));
  }
}

// The second compile must not find the first one's code in the cache.
TEST_P(Rounding, FastMathFusesAnyMultiplyAdd) {
  const Array a = all_of({37}, 3000.3);
  const Array b = all_of({37}, 7000.7);
  const auto result = [&](const Target& chosen) {
    return check(less_itself(f32, chosen), chosen, {a, b}, {.assemble = false, .compare = false})
        .outputs.at(0)
        .values();
  };
  const float x = 3000.3F;
  const float y = 7000.7F;
  EXPECT_THAT(result(target), Each(0));
  EXPECT_THAT(result(GetParam() + ",math=fast"),
              Each(target.has_fma() ? std::fma(-x, y, x * y) : 0));
}

TEST_P(Rounding, ASumOfProductsIsFusedAndTheRestIsNot) {
  const Tensor a = placeholder("a", {4, 64}, f32);
  const Var k = reduce_axis("k", 64);
  const auto source = [&](const auto& body) {
    const Tensor y = compute("y", {4}, body);
    return emit({Schedule({y}), {a, y}}, target, Format::ir);
  };
  const std::string dot = source([&](Var i) { return reduce_sum(a(i, k) * a(0, k), k); });
  EXPECT_EQ(dot.find("fma(") != std::string::npos, target.has_fma());
  EXPECT_THAT(source([&](Var i) { return reduce_sum(a(i, k) * a(0, k) - 1, k) * 3 + 1; }),
              Not(HasSubstr("fma(")));
}

TEST_P(Rounding, ANumberTimesItsConjugateIsReal) {
  const Tensor x = placeholder("x", {2, 19}, f32);
  const Tensor y = compute("y", {19}, [&](Var i) {
    const Expr z = make_complex(x(0, i), x(1, i));
    return imag(z * conj(z));
  });
  EXPECT_THAT(compiled(auto_schedule({x, y}, target))({array({2, 19}, f32, noise)})[0].values(),
              Each(0));
}

TEST_P(Rounding, ThePeakOfAScaledSoftmaxCancelsItself) {
  const Operator op = ops::masked_softmax({1, 8}, f32, target);
  const Array x = all_of({1, 8}, 3.3e12);
  const Array lengths = all_of({1}, 4, i32);
  const CheckReport report = check(op, target, {x, lengths, 0.3}, {.assemble = false});
  EXPECT_THAT(report.outputs.at(0).values(),
              testing::Pointwise(testing::DoubleNear(1e-6), {.25, .25, .25, .25, 0., 0., 0., 0.}));
}

TEST_P(Rounding, StandardisingAConstantFeatureGivesZero) {
  const Array means = Array::from_values({3}, f32, {0.3, 2026, 0.1});
  ModelBuilder model;
  const Tensor x = model.input("x", {3}, f32);
  const Tensor m = model.constant(means);
  const Tensor s = model.constant(all_of({3}, 1e-8));
  const Tensor centred = compute("centred", {3}, [&](Var i) { return x(i) - m(i); });
  model.output("y", compute("y", {3}, [&](Var i) { return centred(i) / s(i); }));
  EXPECT_THAT(compiled(model)({means})[0].values(), ElementsAre(0, 0, 0));
}

TEST_P(Rounding, AConvolutionOfZerosIsZero) {
  const Sizes shape{1, 16, 24, 24};
  const auto within = [&](std::int64_t position, int first, int end) {
    const Sizes i = index_at(position, shape);
    return std::min(i[2], i[3]) >= first && std::max(i[2], i[3]) < end;
  };
  ModelBuilder model;
  const Tensor y = model.conv(model.input("x", {shape.begin(), shape.end()}, f32),
                              model.constant(all_of({16, 16, 3, 3}, 1)), {{}, {}, {1, 1}, {1, 1}});
  model.output("y", compute("nonzero", y.shape(), [&](const Index& i) { return y(i) != 0; }));
  const Array x = array(shape, f32, [&](std::int64_t i) { return within(i, 5, 9); });
  EXPECT_EQ(compiled(model)({x})[0].values(),
            tabulate(x.size(), [&](std::int64_t i) { return within(i, 4, 10); }));
}

TEST(FastMath, ChoosesWinograd) {
  const auto packed = [](const Target& target, ops::ConvAlgorithm algorithm) {
    const ops::Prepacked op =
        ops::prepacked_conv({1, 64, 56, 56}, {64, 64, 3, 3}, f32, {.algorithm = algorithm}, target);
    return op.pack.variants()[0].schedule.to_string();
  };
  using enum ops::ConvAlgorithm;
  EXPECT_NE(packed("cpu", winograd), packed("cpu", direct));
  EXPECT_EQ(packed("cpu", fastest), packed("cpu", direct));
  EXPECT_EQ(packed("cpu,math=fast", fastest), packed("cpu", winograd));
}

// In each case h stays in range, and a product of neighbouring gains does not.
TEST_P(Rounding, ARecurrenceOutlastsTheProductsOfItsGains) {
  const std::int64_t steps = is_full_run() ? 2100 : 200;
  for (const DType type : {f32, f64}) {
    const int most = type == f32 ? 120 : 1000;
    const auto gain = [&](std::int64_t row, std::int64_t t) {
      const bool rises = t % 8 < 4;
      return row == 0 ? 1000 : std::ldexp(1, (rises == (row == 1) ? most : -most) / 2);
    };
    const auto offset = [&](std::int64_t row, std::int64_t t) {
      if (row == 0) return t == steps - 1 ? 1.0 : 0.0;
      return t == 7 ? std::ldexp(1, row == 1 ? -most : most) : 0;
    };
    for (const int axis : {0, 1}) {
      const Sizes shape = axis == 1 ? Sizes{3, steps} : Sizes{steps, 3};
      const auto table = [&](const auto& value) {
        return array(shape, type, [&](std::int64_t position) {
          const Sizes i = index_at(position, shape);
          return value(i[1 - axis], i[axis]);
        });
      };
      std::array<double, 3> h{};
      const Array expected = table([&](std::int64_t row, std::int64_t t) {
        return h.at(row) = gain(row, t) * h.at(row) + offset(row, t);
      });
      const Operator op = ops::linear_recurrence({shape[0], shape[1]}, type, axis, target);
      EXPECT_EQ(compiled(op)({table(gain), table(offset)})[0].values(), expected.values());
    }
  }
}

TEST_P(Rounding, ARecurrenceKeepsInfinities) {
  const Operator op = ops::linear_recurrence({2, 64}, f32, 1, target, /*initial=*/true);
  const Array gains = array({2, 64}, f32, [](std::int64_t i) { return i == 64 ? inf : 1e-9; });
  const Array state = Array::from_values({2}, f32, {inf, 1});
  EXPECT_THAT(compiled(op)({gains, all_of({2, 64}, 1), state})[0].values(), Each(inf));
}

WARPFOLD_ON_TARGETS(Rounding, true);

}  // namespace
}  // namespace warpfold::test
