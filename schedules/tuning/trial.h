// How the tuner sets the knobs of the schedules that one thread writes, and learns what they are.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "schedules/tuning/records.h"

namespace warpfold::tuning {

/// While it lives, this thread's Knobs answer from `wanted` and not from the tuning file.
class Trial {
 public:
  struct Knob {
    std::string work;  ///< A key of Records.
    std::string name;
    std::vector<int> choices;  ///< The usual one first.
    int value = 0;
  };

  explicit Trial(Records wanted);
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;
  ~Trial();

  const std::shared_ptr<const Records> wanted;
  std::vector<Knob> chosen;

 private:
  Trial* outer_;
};

}  // namespace warpfold::tuning
