// Times whole networks.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace warpfold::cli {

struct ImagenetOptions {
  std::vector<std::string> networks;
  std::vector<std::string> files;
  std::string model;  ///< These two only label the output.
  std::string device;
  std::int64_t batch = 1;
  int repeat = 600;
  int concurrent = 1;
  bool percentiles = false;
  bool profile = false;
  std::string image;
  std::string labels;
  std::vector<float> mean{0.485F, 0.456F, 0.406F};
  std::vector<float> deviation{0.229F, 0.224F, 0.225F};
};

}  // namespace warpfold::cli
