// A copy of a CPU view on a device, laid out as the view is.
#pragma once

#include "warpfold/runtime.h"

namespace warpfold::driver {

/// It has the view's strides and alignment, so a kernel takes the same variant for both.
class Mirror {
 public:
  /// On the CPU it is the view itself.
  Mirror(const Array& view, Device device);

  const Array& array() const { return array_; }
  /// Copies the elements back into the view, and leaves its gaps alone.
  void write_back() const;

 private:
  Array view_;
  Array bytes_;  ///< On the device: all that the view spans.
  Array array_;
};

}  // namespace warpfold::driver
