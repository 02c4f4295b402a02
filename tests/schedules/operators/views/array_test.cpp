#include "tests/schedules/operators/views/fixture.h"

namespace warpfold::test {
namespace {

using testing::ElementsAre;

TEST(ArrayViews, SlicePermuteReverseAndBroadcast) {
  const Array a = counting({2, 5});
  EXPECT_THAT(a.slice(1, 1, 5, 2).values(), ElementsAre(1, 3, 6, 8));
  EXPECT_THAT(a.slice(-1, 0, 5, 2).slice(0, 1, 2).values(), ElementsAre(5, 7, 9));
  EXPECT_THAT(a.slice(1, 4, 5, INT64_MAX).values(), ElementsAre(4, 9));
  EXPECT_THAT(a.slice(1, 5, 5).shape(), ElementsAre(2, 0));
  EXPECT_THAT(a.slice(1, 0, 2).permute({1, 0}).values(), ElementsAre(0, 5, 1, 6));
  EXPECT_THAT(a.reverse(1).slice(1, 0, 5, 3).reverse(0).values(), ElementsAre(9, 6, 4, 1));
  const Array wide = a.slice(1, 2, 3).broadcast({2, 2, 2});
  EXPECT_THAT(wide.strides(), ElementsAre(0, 5, 0));
  EXPECT_THAT(wide.values(), ElementsAre(2, 2, 7, 7, 2, 2, 7, 7));
}

TEST(ArrayViews, ShareTheMemoryAndKeepItAlive) {
  auto memory = std::make_shared<std::array<float, 4>>(std::array<float, 4>{1, 2, 3, 4});
  const std::weak_ptr<void> watched = memory;
  Array tail = Array::view(std::move(memory), {4}, f32).reverse(0).slice(0, 0, 2);
  EXPECT_FALSE(watched.expired());
  EXPECT_THAT(tail.values(), ElementsAre(4, 3));
  tail = {};
  EXPECT_TRUE(watched.expired());
}

TEST(ArrayViews, ConjugateAndAdjoint) {
  for (const DType type : {c64, c128}) {
    const Array z = Array::from_values({1, 2}, type, {1, 2, 3, -4});
    EXPECT_THAT(z.conjugate().values(), ElementsAre(1, -2, 3, 4));
    EXPECT_THAT(z.conjugate().conjugate().values(), ElementsAre(1, 2, 3, -4));
    EXPECT_THAT(z.adjoint().shape(), ElementsAre(2, 1));
    EXPECT_THAT(z.adjoint().reverse(0).broadcast({1, 2, 1}).values(), ElementsAre(3, 4, 1, -2));
    EXPECT_EQ(z.adjoint().data(), z.data());
    EXPECT_FALSE(z.adjoint().to({}).is_conjugated());
  }
  EXPECT_FALSE(counting({2, 2}).adjoint().is_conjugated());
}

TEST(ArrayViews, RefuseWhatCannotBe) {
  const Array a = counting({2, 5});
  EXPECT_THAT([&] { a.slice(2, 0, 1); },
              refused("cannot slice axis 2 of an array of shape [2, 5]"));
  EXPECT_THAT([&] { a.slice(1, 0, 6); }, refused("end <= 5"));
  EXPECT_THAT([&] { a.slice(1, 3, 2); }, refused("begin <= end"));
  EXPECT_THAT([&] { a.slice(1, 0, 5, -1); }, refused("positive step"));
  EXPECT_THAT([&] { a.permute({0, 0}); }, refused("Name each axis once"));
  EXPECT_THAT([&] { a.permute({0}); }, refused("Name each axis once"));
  EXPECT_THAT([&] { a.broadcast({3, 5}); }, refused("cannot broadcast the shape [2, 5] to [3, 5]"));
  EXPECT_THAT([&] { a.broadcast({5}); }, refused("cannot broadcast"));
  EXPECT_THAT([&] { counting({3}).adjoint(); }, refused("adjoint"));
  EXPECT_THAT([&] { a.read_only().copy_from(a); }, refused("read-only"));
}

TEST(ArrayViews, AKernelRefusesConjugatedViewsAndReadOnlyOutputs) {
  const Tensor x = placeholder("x", {2}, c64);
  const Kernel copy = compile({x, compute("y", {2}, [&](Var i) { return x(i); })}, "cpu");
  const Array in = Array::from_values({2}, c64, {1, 2, 3, 4});
  const Array out({2}, c64);
  EXPECT_THAT([&] { copy(in.conjugate(), out); }, refused("x of y is a conjugated view"));
  EXPECT_THAT([&] { copy(in, out.read_only()); }, refused("is an output, but is read-only"));
  copy(in.read_only(), out);
  EXPECT_EQ(out.values(), in.values());
}

}  // namespace
}  // namespace warpfold::test
