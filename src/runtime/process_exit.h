// A vendor's runtime may shut down before the host program's global Kernels and Arrays are
// destroyed, and HIP's then crashes if it is called. So once the process is ending, drivers free
// nothing, and leave that to the operating system.
#pragma once

namespace warpfold::runtime {

/// A driver calls this once it has started its vendor's runtime.
void watch_for_exit();

bool process_is_exiting();

}  // namespace warpfold::runtime
