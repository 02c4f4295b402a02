#include "codegen/emulator/image.h"

namespace warpfold::codegen::emulator {

std::unique_ptr<Image> load_image(std::string_view code) {
  return code.starts_with("\177ELF") ? load_code_object(code) : load_ptx(code);
}

}  // namespace warpfold::codegen::emulator
