// One schedule for every matrix unit, and the faults that the checker must find in its code.
#include <regex>

#include "driver/check/check.h"
#include "driver/jit.h"
#include "ir/text.h"
#include "tests/support/matrix_chips.h"

namespace warpfold::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

struct Product {
  Operator tiled(int buffers) {
    const auto [down, warp, rows] = s[c].split(i, 4, 16);
    const auto [across, columns] = s[c].split(j, 64);
    const auto [slab, step] = s[c].split(k, 32);
    s[c].reorder({down, across, warp, slab, rows, columns, step});
    s[c].bind(down, block_y).bind(across, block_x).bind(warp, thread_z);
    s[c].tensorize(rows, columns, step);
    for (const Tensor& factor : {a, b}) {
      Stage tile = s[s.cache_read(factor, shared)].compute_at(s[c], slab);
      const auto [part, lane] = tile.split(tile.axis(1), 8);
      tile.bind(tile.fuse({tile.axis(0), part}), all_threads).vectorize(lane);
      tile.swizzle().pipeline(buffers);
    }
    return {s, {a, b, c}};
  }

  Tensor a = placeholder("a", {40, 168}, f16);
  Tensor b = placeholder("b", {168, 72}, f16);
  Var k = reduce_axis("k", 168);
  Tensor c = compute("c", {40, 72}, [this](Var row, Var column) {
    return reduce_sum(cast(f32, a(row, k)) * cast(f32, b(k, column)), k);
  });
  Schedule s{c};
  Var i = s[c].axis(0);
  Var j = s[c].axis(1);
};

class Tensorize : public OnTarget {};

TEST_P(Tensorize, APipelineOfAnyDepthIsRight) {
  for (const int buffers : {1, 2, 3, 7}) checked(Product().tiled(buffers));
}

WARPFOLD_ON_MATRIX_CHIPS(Tensorize);

class WithoutAUnit : public OnTarget {};

TEST_P(WithoutAUnit, TheSameScheduleRunsOnMultiplyAdds) { checked(Product().tiled(3)); }

std::vector<std::string> plain_chips() {
  std::vector<std::string> names = target_names(false);
  std::erase_if(names, [](const std::string& name) { return !name.starts_with("spirv,"); });
  return names;
}

GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(WithoutAUnit);
INSTANTIATE_TEST_SUITE_P(On, WithoutAUnit, testing::ValuesIn(plain_chips()), test_name);

TEST(Tensorize, NeedsASumOfProducts) {
  Product p;
  const Tensor best = compute(
      "best", {40, 72}, [&](Var i, Var j) { return reduce_max(p.a(i, p.k) + p.b(p.k, j), p.k); });
  Schedule s({best});
  const auto use = [&] {
    s[best].tensorize(s[best].axis(0), s[best].axis(1), p.k);
    driver::lower({s, {p.a, p.b, best}}, representative_targets().back());
  };
  EXPECT_THAT(use, ThrowsMessage<ScheduleError>(HasSubstr("not one sum")));
}

struct Plant {
  const char* chip;
  const char* pattern;  // In the text of the program after the last pass.
  const char* replacement;
  const char* fault;
};

class Planted : public testing::TestWithParam<Plant> {};

TEST_P(Planted, FaultIsReported) {
  const Plant& plant = GetParam();
  const std::string kind = std::string(plant.chip).substr(0, 4);
  const auto is_built = [&](const std::string& name) { return name.starts_with(kind); };
  if (std::ranges::none_of(target_names(), is_built)) GTEST_SKIP() << "no back end";
  const auto edit = [&](ir::Program& program) {
    const std::string text = ir::to_text(program);
    const std::string edited =
        std::regex_replace(text, std::regex(plant.pattern), plant.replacement,
                           std::regex_constants::format_first_only);
    ASSERT_NE(edited, text);
    program = ir::parse_program(edited);
  };
  const CheckReport report = driver::check_edited(Product().tiled(3), plant.chip, {},
                                                  {.emulate = true, .assemble = false}, edit);
  EXPECT_THAT(report.to_string(), testing::ContainsRegex(plant.fault));
}

INSTANTIATE_TEST_SUITE_P(
    Of, Planted,
    testing::Values(
        // Missing waits.
        Plant{"nvptx:sm_80", "wait_group 1", "wait_group 2", "race: .*cp.async"},
        Plant{"nvptx:sm_90a", "wait_group.sync.aligned 1", "wait_group.sync.aligned 2", "wgmma"},
        Plant{"nvptx:sm_90a", "@!done bra again;", "", "(race|missing_wait): .*bulk"},
        // Wrong swizzles.
        Plant{"nvptx:sm_90a", "\\| 4611686293305294848", "| 9223372311732682752", "wrong_result"},
        Plant{"nvptx:sm_80", " \\^ ", " | ", "race|uninitialized|wrong_result"},
        Plant{"rocm:gfx942", " \\^ ", " | ", "race|uninitialized|wrong_result"},
        // Wrong layouts.
        Plant{"nvptx:sm_80", "\\.trans", "", "wrong_result"},
        Plant{"rocm:gfx1201", R"((\w+_left\w*\[[^\]]*\]), (\w+_right\w*\[[^\]]*\]))", "$2, $1",
              "wrong_result"}));

}  // namespace
}  // namespace warpfold::test
