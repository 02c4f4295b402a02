// What a driver learns from a fatbin, a cubin, PTX text or an AMD code object.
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
  std::string arch;       ///< Empty if the image is none of these.
  bool portable = false;  ///< It has PTX that also runs on later chips.
  std::string ptx;        ///< Empty for a bare cubin or a code object.
  std::map<std::string, KernelInfo> kernels;
};

Binary read_binary(const char* image);

}  // namespace standin
