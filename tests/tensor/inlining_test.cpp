#include "tensor/inlining.h"

#include <gtest/gtest.h>

#include "tensor/reads.h"

namespace warpfold::tensor {
namespace {

using Element = std::function<Expr(const Var&)>;
using Reader = std::function<Expr(const Tensor&, const Var&, const Var&)>;

// What inlining a stage of 8 elements into one of 8 by `columns` would do.
Inlining judged(const Element& element, const Reader& read, int columns = 1) {
  const Tensor stage = compute("stage", {8}, element);
  const Tensor reader = compute("reader", {8, columns},
                                [&](const Var& i, const Var& j) { return read(stage, i, j); });
  std::vector<Definition> copies{*stage.definition(), *reader.definition()};
  Inliner inliner({{copies.data(), {stage}}, {&copies[1], {reader}}});
  inliner.keep(1);
  const Inlining effect = inliner.judge(0);
  inliner.substitute(0);
  EXPECT_TRUE(reads_of(copies[1], stage.definition()).empty());
  return effect;
}

TEST(Inliner, JudgesAStageByTheWorkThatItWouldRepeat) {
  const Tensor x = placeholder("x", {8}, f32);
  const Tensor mask = placeholder("mask", {8}, boolean);
  const Element view = [&](const Var& i) { return x(7 - i); };
  const Element cheap = [&](const Var& i) { return x(i) * 2; };
  const Element costly = [&](const Var& i) { return exp(x(i)); };
  const Element masked = [&](const Var& i) { return select(mask(i), x(i), 0); };
  const Reader once = [](const Tensor& t, const Var& i, const Var&) { return t(i); };
  const Reader twice = [](const Tensor& t, const Var& i, const Var&) { return t(i) + t(7 - i); };

  EXPECT_EQ(judged(view, twice, 4), Inlining::free);
  EXPECT_EQ(judged(costly, once), Inlining::moves_work);
  EXPECT_EQ(judged(cheap, once, 4), Inlining::repeats_cheap_work);
  EXPECT_EQ(judged(cheap, twice), Inlining::repeats_cheap_work);
  EXPECT_EQ(judged(costly, once, 4), Inlining::repeats_costly_work);
  EXPECT_EQ(judged(costly, twice), Inlining::repeats_costly_work);
  EXPECT_EQ(judged(masked, twice), Inlining::repeats_costly_work);
}

}  // namespace
}  // namespace warpfold::tensor
