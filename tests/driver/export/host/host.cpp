// host LIBRARY SIDE CLASSES IMAGE ANSWER: runs an exported network on a file of floats, and prints
// what the process has mapped. It is linked with nothing of Warpfold.
#include <dlfcn.h>

#include <fstream>
#include <iostream>
#include <string>
#include <vector>

#include "warpfold/c_types.h"

int main(int argc, char** argv) {
  void* library = argc == 6 ? dlopen(argv[1], RTLD_NOW) : nullptr;
  if (library == nullptr) return 2;
  std::vector<std::int64_t> in{1, 3, std::stoi(argv[2]), std::stoi(argv[2])};
  std::vector<std::int64_t> out{1, std::stoi(argv[3])};
  std::string image(sizeof(float) * 3 * in[2] * in[3], 0);
  std::string answer(sizeof(float) * out[1], 0);
  std::ifstream(argv[4], std::ios::binary).read(image.data(), std::ssize(image));

  const DLTensor x{image.data(), {kDLCPU, 0}, 4, {kDLFloat, 32, 1}, in.data()};
  const DLTensor y{answer.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, out.data()};
  using Run = WarpfoldStatus (*)(const DLTensor*, const DLTensor*, const WarpfoldRunOptions*);
  if (reinterpret_cast<Run>(dlsym(library, "resnet_run"))(&x, &y, nullptr) != WARPFOLD_OK) {
    std::cerr << reinterpret_cast<const char* (*)()>(dlsym(library, "resnet_error"))();
    return 1;
  }
  std::ofstream(argv[5], std::ios::binary) << answer;
  std::cout << std::ifstream("/proc/self/maps").rdbuf();
}
