#include "codegen/emulator/image.h"

#include "warpfold/error.h"

namespace warpfold::codegen::emulator {

std::unique_ptr<Image> load_image(std::string_view code) {
  if (!code.starts_with("\177ELF")) return load_ptx(code);
  throw InputError("this is neither PTX nor an AMD code object");
}

}  // namespace warpfold::codegen::emulator
