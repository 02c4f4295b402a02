// What in the tuning file had no effect. The schedules report how they use each record, and
// take_tuning_warnings of <warpfold/tune.h> tells the user.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace warpfold::driver {

/// A schedule has looked up the `record` of `work` in `file`.
void note_record(const std::string& file, const std::string& work,
                 const std::map<std::string, int>& record);
/// It has then asked for this knob.
void note_knob(const std::string& work, const std::string& knob, const std::vector<int>& choices);

}  // namespace warpfold::driver
