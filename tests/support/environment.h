// For tests of what the library finds around it: variables, files and other libraries.
#pragma once

#include <gmock/gmock.h>

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <optional>
#include <string>

namespace warpfold {

/// Sets an environment variable for as long as it lives.
class Setting {
 public:
  Setting(const char* name, const std::string& value) : name_(name) {
    if (const char* const old = std::getenv(name)) old_ = old;
    setenv(name, value.c_str(), 1);
  }
  Setting(const Setting&) = delete;
  Setting& operator=(const Setting&) = delete;
  ~Setting() { old_ ? setenv(name_, old_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> old_;
};

/// Checks what `action` returns, or the message that it throws, in a process that has loaded
/// nothing yet. That process runs the test from its start, but skips its other such checks.
inline void expect_in_new_process(const std::function<std::string()>& action,
                                  const testing::Matcher<const std::string&>& matcher) {
  const auto report = [&] {
    try {
      std::fputs(action().c_str(), stderr);
    } catch (const std::exception& error) {
      std::fputs(error.what(), stderr);
    }
    std::_Exit(0);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(report(), testing::ExitedWithCode(0), matcher);
}

}  // namespace warpfold
