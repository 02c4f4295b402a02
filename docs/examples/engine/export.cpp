// The build runs this with the library's path and then its targets.
#include <iostream>

#include "exports.h"

int main(int argc, char** argv) try {
  warpfold::export_library(argv[1], engine_exports(), {argv + 2, argv + argc});
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
