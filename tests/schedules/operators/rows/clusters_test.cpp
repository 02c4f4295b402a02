// Rows that are too long for a block, and that a cluster of blocks holds.
#include "driver/check/check.h"
#include "ir/text.h"
#include "tests/support/on_targets.h"
#include "warpfold/ops.h"

namespace warpfold::test {
namespace {

class Clusters : public OnTarget {
 protected:
  void reads_once(const char* name, std::int64_t columns) const {
    SCOPED_TRACE(name);
    const Operator op = ops::named(name, {{2, columns}}, f32, {}, target);
    const CheckReport report = checked(op, {}, {.sizes = {{"eps", 1e-5}}, .emulate = true});
    const std::int64_t factors = std::ssize(op.variants()[0].parameters) - 2;
    EXPECT_EQ(report.kernels, 1);
    EXPECT_EQ(report.spill_bytes, 0);
    EXPECT_LE(report.counters.value().global_read_bytes, (1 + factors) * 2 * columns * 4);
  }
};

TEST_P(Clusters, SoftmaxAndTheNormsReadALongRowOnce) {
  reads_once("softmax", 262144);
  reads_once("softmax", 50257);
  reads_once("rms_norm", 65536);
  if (is_full_run()) reads_once("layer_norm", 262144);
}

TEST_P(Clusters, ABarrierOfOneBlockIsReported) {
  const auto edit = [](ir::Program& program) {
    program.functions[0].body =
        ir::expand(program.functions[0].body, [](ir::Stmt stmt, ir::Block& out) {
          const auto* call = stmt.as<ir::Call>();
          if (call == nullptr || call->name.find("barrier.cluster") == std::string::npos) {
            out.push_back(std::move(stmt));
          } else {
            out.emplace_back(ir::Call{"ptx bar.sync 0;"});
          }
        });
  };
  const Operator op = ops::softmax({1, 65536}, f32, 1, target);
  const CheckReport report =
      driver::check_edited(op, target, {}, {.emulate = true, .compare = false}, edit);
  EXPECT_THAT(report.to_string(), testing::ContainsRegex("race|uninitialized"));
}

std::vector<std::string> chips_with_clusters() {
  std::vector<std::string> names;
  for (const std::string& name : target_names(false)) {
    if (name.find(":sm_") != std::string::npos)
      names.push_back(name.substr(0, name.find(':')) + ":sm_90");
  }
  return names;
}

GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Clusters);
INSTANTIATE_TEST_SUITE_P(On, Clusters, testing::ValuesIn(chips_with_clusters()), test_name);

}  // namespace
}  // namespace warpfold::test
