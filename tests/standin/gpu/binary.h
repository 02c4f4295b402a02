// What a driver learns from a cubin, PTX text or an AMD code object.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

namespace standin {

struct KernelInfo {
  struct Parameter {
    std::size_t offset = 0;
    std::size_t bytes = 0;
    bool pointer = false;  ///< Where the metadata says so.
  };
  std::vector<Parameter> parameters;
  unsigned max_threads = 1024;
  bool exact_threads = false;
};

struct Binary {
  std::string arch;       ///< Empty if the image is none of the three.
  bool portable = false;  ///< PTX, which also runs on later chips.
  std::map<std::string, KernelInfo> kernels;
};

Binary read_binary(const char* image);

}  // namespace standin
