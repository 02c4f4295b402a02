// Every form of instruction that the emulator implements for sm_90, as a line of PTX to try.
//
// A form reads registers such as %f0, %f1 and %f2 and writes those such as %rf and %rf1. The
// letters give the kind of value:
//
//   s, w, l   integers of 16, 32 and 64 bits      f, d     f32 and f64
//   n         a small word, such as a shift       h, hh    f16 and f16x2
//   p         a predicate                         g, gg    bf16 and bf16x2
//   a         an f32 between -pi and pi
//
// %global and %shared point to 16 bytes of the thread's own, and %half is the mask of its half of
// the warp. %t (a predicate), %u, %v (words) and %x (64 bits) are for any use.
#pragma once

#include <string>
#include <vector>

namespace warpfold::ptx_test {

struct Form {
  std::string text;
  /// How far an approximate instruction may be from the nearest value.
  double relative = 0;
  double absolute = 0;
};

std::vector<Form> all_forms();

}  // namespace warpfold::ptx_test
