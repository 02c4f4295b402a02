#pragma once

#include <memory>

#include "runtime/module.h"

namespace warpfold::codegen::cpu {

/// Links the object file in `code.binary` into this process. It can reach the C library's math and
/// memory functions, and nothing else.
std::unique_ptr<runtime::Module> load_object(const runtime::Code& code);

}  // namespace warpfold::codegen::cpu
