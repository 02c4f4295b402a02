#pragma once

#include <stdexcept>
#include <string>

namespace warpfold {

/// Every failure in the library: it never aborts, exits or prints.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The caller's definition, argument, target or file is at fault.
class InputError : public Error {
 public:
  using Error::Error;
};

/// An illegal schedule. The message reads "cannot ACTION axis AXIS of stage STAGE: REASON." with
/// the remedy on a second line.
class ScheduleError : public InputError {
 public:
  ScheduleError(const std::string& action, const std::string& stage, const std::string& axis,
                const std::string& reason, const std::string& remedy)
      : InputError("cannot " + action + (axis.empty() ? "" : " axis " + axis + " of") + " stage " +
                   stage + ": " + reason + ".\n" + remedy + ".") {}
};

}  // namespace warpfold
