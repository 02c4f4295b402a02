// What PyTorch's autograd must be told of a call. Without PyTorch these do next to nothing.
#pragma once

#include "python/bindings.h"

namespace warpfold::python {

/// Whether PyTorch would carry a gradient or a tangent through an operation on these values.
bool is_differentiated(nb::handle values);
/// Throws InputError if so. `what` is the subject of its message.
void refuse_if_differentiated(nb::handle values, const char* what);

/// Makes a backward pass raise if it needs what this tensor held before the call wrote it.
void mark_written(nb::handle tensor);

}  // namespace warpfold::python
