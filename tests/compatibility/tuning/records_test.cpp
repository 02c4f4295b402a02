// Each record that the release wrote still sets the knobs of its operator.
#include <gmock/gmock.h>

#include <fstream>
#include <sstream>

#include "schedules/named/table.h"
#include "schedules/tuning/trial.h"
#include "tests/support/environment.h"
#include "warpfold/warpfold.h"

namespace warpfold {
namespace {

// A user's own schedule, from docs/tuning.md.
Operator column_sums(const Target& target) {
  const Var k = reduce_axis("k", 256);
  const Tensor x = placeholder("x", {256, 1024}, f32);
  const Tensor y = compute("y", {1024}, [&](Var j) { return reduce_sum(x(k, j), k); });
  const Knobs knobs("column_sums", {y}, target);
  const Schedule s({y});
  const auto [group, lane] = s[y].split(s[y].axis(0), knobs.choose("lanes", 8, {16, 32, 64}));
  s[y].reorder({group, s[y].reduce_axis(), lane}).vectorize(lane);
  return {s, {x, y}};
}

// From a comment such as "sum 40,1100 axis=0".
Operator make(const std::string& comment, const Target& target) {
  std::istringstream words(comment);
  std::string name;
  words >> name;
  if (name == "column_sums") return column_sums(target);
  std::vector<std::string> shapes;
  std::vector<std::string> settings;
  for (std::string word; words >> word;) {
    (word.find('=') == std::string::npos ? shapes : settings).push_back(word);
  }
  return ops::named(name, by_name::parse_shapes(shapes), f32, settings, target);
}

// Those for the targets that this build has.
std::vector<std::string> record_lines() {
  const std::vector<BackendStatus> backends = backend_status();
  std::ifstream file(RECORDS);
  std::vector<std::string> lines;
  for (std::string line; std::getline(file, line);) {
    for (const BackendStatus& backend : backends) {
      if (backend.can_compile && line.starts_with(backend.kind + ":")) lines.push_back(line);
    }
  }
  return lines;
}

class StoredRecord : public testing::TestWithParam<std::string> {
 protected:
  const std::string& line = GetParam();
  const Target target{line.substr(0, line.find(" |"))};
  const std::string key = line.substr(0, line.rfind(" |"));
  const std::string comment = line.substr(line.find('#') + 1);
};
INSTANTIATE_TEST_SUITE_P(OfTheRelease, StoredRecord, testing::ValuesIn(record_lines()));

TEST_P(StoredRecord, SetsEachKnobThatStillOffersItsValue) {
  const auto records = tuning::read_records(RECORDS);
  const tuning::Values& recorded = records->at(key);
  const tuning::Trial trial(*records);
  make(comment, target);
  int applied = 0;
  for (const tuning::Trial::Knob& knob : trial.chosen) {
    const auto found = recorded.find(knob.name);
    if (found == recorded.end() || std::ranges::count(knob.choices, found->second) == 0) continue;
    EXPECT_EQ(knob.value, found->second) << knob.name << " of " << knob.work;
    ++applied;
  }
  EXPECT_GT(applied, 0);
}

TEST_P(StoredRecord, ChangesTheKernelButNotItsResult) {
  const std::string usual = emit(make(comment, target), target, Format::ir);
  const Setting file("WARPFOLD_TUNING", RECORDS);
  const Operator tuned = make(comment, target);
  EXPECT_FALSE(emit(tuned, target, Format::ir) == usual);
  if (!target.is_gpu() && !target.has_device()) GTEST_SKIP() << "this CPU cannot run it";
  const CheckReport report = check(tuned, target, {}, {.assemble = false});
  EXPECT_TRUE(report.ok) << report.to_string();
}

}  // namespace
}  // namespace warpfold
