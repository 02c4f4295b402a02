#include "warpfold/tune.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>

#include "schedules/tuning/records.h"
#include "tests/support/environment.h"

namespace warpfold {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int wasteful = 2000;
constexpr int wrong = 2;
constexpr int illegal = 3;

class Tuning : public testing::Test {
 protected:
  Tuning() { fs::create_directories(folder); }
  ~Tuning() override { fs::remove_all(folder); }

  // y = 2x, found over and over. So much is wasted that no noise can hide which candidate is best.
  Operator doubling(const Target& target, int size = 64) {
    const Tensor x = placeholder("x", {size}, f32);
    repeats = Knobs("doubling", {x}, target).choose("repeats", wasteful, {1, wrong, illegal});
    const Var k = reduce_axis("k", repeats);
    const Tensor y = compute("y", {size}, [&](Var i) {
      return reduce_max(x(i) * (repeats == wrong ? 3 : 2) - cast(f32, k), k);
    });
    const Schedule s({y});
    if (repeats == illegal) s[y].bind(s[y].axis(0), thread_x);
    return {s, {x, y}};
  }

  TuneReport tuned(const TuneOptions& options = {}) {
    return tune([&](const Target& target) { return doubling(target); }, "cpu", options);
  }
  int picked_up(const Target& target = "cpu", int size = 64) {
    doubling(target, size);
    return repeats;
  }

  void write(const std::string& text) const { std::ofstream(file) << text; }
  std::string read() const { return (std::ostringstream() << std::ifstream(file).rdbuf()).str(); }

  const fs::path folder =
      fs::temp_directory_path() / ("warpfold-tuning-" + std::to_string(getpid()));
  const fs::path file = folder / "tuning.txt";
  const Setting setting{"WARPFOLD_TUNING", file};
  int repeats = 0;
};

TEST_F(Tuning, KeepsTheFastestCandidateThatIsRight) {
  EXPECT_EQ(picked_up(), wasteful);
  const TuneReport report = tuned();
  EXPECT_EQ(report.knobs.at("repeats"), 1);
  EXPECT_EQ(report.wrong, 1);
  EXPECT_EQ(report.refused, 1);
  EXPECT_THAT(read(),
              testing::MatchesRegex(
                  "warpfold tuning 1\ncpu:.* \\| doubling f32\\[64\\] \\w{8}/2 \\| repeats=1\n"));
  EXPECT_EQ(picked_up(), 1);
  EXPECT_EQ(picked_up("cpu", 65), wasteful);
  EXPECT_EQ(picked_up("cpu,invariant"), wasteful);
}

TEST_F(Tuning, StartsFromTheRecordAndNeverGoesBack) {
  tuned();
  const std::string first = read();
  EXPECT_EQ(tuned().speedup, 1);
  EXPECT_EQ(read(), first);
}

TEST_F(Tuning, AnInterruptLosesNoGain) {
  const auto interrupt = [](const TuneReport& report) {
    if (report.speedup > 1) throw std::runtime_error("interrupted");
    return true;
  };
  EXPECT_THAT([&] { tuned({.progress = interrupt}); },
              ThrowsMessage<std::runtime_error>("interrupted"));
  EXPECT_EQ(picked_up(), 1);
}

TEST_F(Tuning, EndsWithItsTimeOrWhenAsked) {
  EXPECT_EQ(tuned({.seconds = 1e-9}).candidates, 0);
  EXPECT_EQ(tuned({.progress = [](const TuneReport&) { return false; }}).candidates, 0);
  EXPECT_THROW(tuned({.seconds = 0}), InputError);
}

TEST_F(Tuning, KeepsOtherLinesAndReadsThemAsEditorsSaveThem) {
  write(
      "\xEF\xBB\xBF# mine\r\nwarpfold  tuning 1\r\n\r\n# yours\rcuda:sm_90|other   f32[1]|\ta=-1 "
      "b=2 # why");
  tuned();
  EXPECT_THAT(read(), HasSubstr("b=2 # why\n"));
  EXPECT_EQ(tuning::read_records(file)->at("cuda:sm_90 | other f32[1]"),
            (tuning::Values{{"a", -1}, {"b", 2}}));
  EXPECT_EQ(picked_up(), 1);
}

TEST_F(Tuning, AValueThatIsNoLongerOfferedIsIgnored) {
  tuned();
  std::string text = read();
  write(text.insert(text.size() - 1, "7"));
  EXPECT_EQ(picked_up(), wasteful);
}

TEST_F(Tuning, ARecordOfAnotherEditionServesWorkOfItsNameAndShapes) {
  const std::string start = "warpfold tuning 1\n" + Target("cpu").name();
  const auto with = [&](const std::string& work) {
    write(start + " | " + work + " | repeats=1 gone=4\n");
    return picked_up();
  };
  take_tuning_warnings();
  EXPECT_EQ(with("doubling f32[64] 00000000"), 1);
  EXPECT_EQ(picked_up("cpu", 65), wasteful);
  EXPECT_EQ(picked_up("cpu,invariant"), wasteful);
  EXPECT_EQ(with("x f32[3] f32[64] 00000000/1"), 1);
  EXPECT_EQ(with("doubling f32[64] 00000000/2"), wasteful);
  EXPECT_EQ(with("doubling_twice f32[64] 00000000"), wasteful);
  EXPECT_EQ(with("doubling f32[64] f32[3] 00000000"), wasteful);
  EXPECT_THAT(take_tuning_warnings(), testing::IsEmpty());
}

TEST_F(Tuning, ARecordWithTheRightHashComesFirst) {
  tuned();
  std::string text = read();
  const std::string stale = Target("cpu").name() + " | doubling f32[64] 00000000 | repeats=2\n";
  write(text + stale);
  EXPECT_EQ(picked_up(), 1);
  write(text.erase(text.rfind("/2"), 2) + stale);
  EXPECT_EQ(picked_up(), 1);
}

TEST_F(Tuning, CanGoBackFromAnInheritedValueToTheUsualOne) {
  const auto make = [&](const Target& target) {
    const Tensor x = placeholder("x", {64}, f32);
    repeats = Knobs("doubling", {x}, target).choose("repeats", 1, {wasteful});
    const Var k = reduce_axis("k", repeats);
    const Tensor y = compute("y", {64}, [&](Var i) { return reduce_max(x(i) - cast(f32, k), k); });
    return Operator(Schedule({y}), {x, y});
  };
  write("warpfold tuning 1\n" + Target("cpu").name() + " | doubling f32[64] 0 | repeats=2000\n");
  make("cpu");
  EXPECT_EQ(repeats, wasteful);
  tune(make, "cpu");
  make("cpu");
  EXPECT_EQ(repeats, 1);
}

TEST_F(Tuning, ADamagedFileIsNamedAndLeftAlone) {
  for (const auto& [text, problem] :
       {std::pair("warpfold tuning 2\n", ":1: this Warpfold reads version 1"),
        {"notes\n", ":1: a tuning file"},
        {"warpfold tuning 1\r\ncpu | x | a=b\n", ":2: expected"}}) {
    write(text);
    EXPECT_THAT([&] { tuned(); }, ThrowsMessage<InputError>(HasSubstr(file.native() + problem)));
    EXPECT_EQ(read(), text);
  }
}

TEST_F(Tuning, SaysWhatItLacks) {
  const Tensor x = placeholder("x", {1}, f32);
  const Tensor y = compute("y", {1}, [&](Var i) { return x(i); });
  EXPECT_THAT([&] { tune([&](const Target&) { return Operator(Schedule({y}), {x, y}); }, "cpu"); },
              ThrowsMessage<InputError>(HasSubstr("no knobs")));
  write("");
  const Setting below_a_file("WARPFOLD_TUNING", file / "tuning.txt");
  EXPECT_THAT([&] { tuned(); }, ThrowsMessage<Error>(HasSubstr("cannot write")));
}

TEST_F(Tuning, ConcurrentWritersLoseNoRecord) {
  constexpr int writers = 8;
  std::vector<std::jthread> threads;
  for (int i = 0; i < writers; ++i) {
    threads.emplace_back([&, i] {
      tuning::update_records(file, {{"cpu | work" + std::to_string(i), {{"knob", i}}}});
      tuning::read_records(file);
    });
  }
  threads.clear();
  EXPECT_EQ(tuning::read_records(file)->size(), writers);
}

TEST_F(Tuning, AMistypedKnobOrValueIsWarnedOfOnce) {
  tuned();
  const std::string recorded = read();
  const auto warnings_with = [&](const std::string& setting) {
    write(recorded.substr(0, recorded.rfind("repeats=")) + setting + "\n");
    picked_up();
    return take_tuning_warnings();
  };
  take_tuning_warnings();
  EXPECT_THAT(warnings_with("repeats=1"), testing::IsEmpty());
  EXPECT_THAT(warnings_with("repeat=1"),
              testing::ElementsAre(testing::ContainsRegex("tuning.txt: repeat=1 .* only repeats")));
  EXPECT_THAT(warnings_with("repeat=1"), testing::IsEmpty());
  EXPECT_THAT(warnings_with("repeats=1000"),
              testing::ElementsAre(HasSubstr("takes 1, 2, 3, 2000")));
}

TEST_F(Tuning, RefusesASizeThatTheOperatorLacks) {
  EXPECT_THAT([&] { tuned({.sizes = {{"row", 3}}}); }, ThrowsMessage<InputError>(HasSubstr("row")));
}

}  // namespace
}  // namespace warpfold
