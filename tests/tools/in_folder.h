// Runs the warpfold program as a user does, in a folder of its own.
#pragma once

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/wait.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

namespace warpfold::test {

class InFolder : public ::testing::Test {
 protected:
  struct Outcome {
    int status;
    std::string out;
    std::string err;
  };

  void SetUp() override {
    folder_ = ::testing::TempDir() + "warpfold-test-XXXXXX";
    ASSERT_NE(mkdtemp(folder_.data()), nullptr);
  }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  std::filesystem::path path(const std::string& name) const {
    return std::filesystem::path(folder_) / name;
  }
  void write(const std::string& name, const std::string& content) const {
    std::ofstream(path(name), std::ios::binary) << content;
  }
  std::string read(const std::string& name) const {
    return (std::ostringstream() << std::ifstream(path(name), std::ios::binary).rdbuf()).str();
  }

  Outcome run(const std::string& arguments, const std::string& before = "") const {
    const std::string command = fmt::format("cd '{}' && {} '{}' >out 2>err {}", folder_, before,
                                            WARPFOLD_PROGRAM, arguments);
    const int status = std::system(command.c_str());  // NOLINT(bugprone-command-processor)
    return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read("out"), read("err")};
  }
  std::string output_of(const std::string& arguments) const {
    const Outcome outcome = run(arguments);
    EXPECT_EQ(outcome.status, 0) << arguments << '\n' << outcome.out;
    EXPECT_EQ(outcome.err, "") << arguments;
    return outcome.out;
  }
  void expect_error(const std::string& arguments, const std::string& text, int status = 2) const {
    const Outcome outcome = run(arguments);
    EXPECT_EQ(outcome.status, status) << arguments;
    EXPECT_EQ(outcome.out, "") << arguments;
    EXPECT_THAT(outcome.err,
                testing::AllOf(testing::StartsWith("warpfold: "), testing::HasSubstr(text)))
        << arguments;
    EXPECT_LE(std::ranges::count(outcome.err, '\n'), 2) << outcome.err;
  }

 private:
  std::string folder_;
};

}  // namespace warpfold::test
