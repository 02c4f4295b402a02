# The runtime: all that running a plan needs, with no IR and no LLVM.
add_library(warpfold_runtime STATIC)
warpfold_add_sources(warpfold_runtime .)
target_link_libraries(warpfold_runtime PRIVATE warpfold_internal)
target_include_directories(warpfold_runtime PUBLIC ${PROJECT_SOURCE_DIR}/include)

# Only the header: the library is opened when a call first needs a second thread.
find_path(WARPFOLD_PTHREADPOOL_INCLUDE pthreadpool.h REQUIRED)
target_include_directories(warpfold_runtime SYSTEM PRIVATE ${WARPFOLD_PTHREADPOOL_INCLUDE})

# Builds drivers/<kind>.cpp for a Device::Kind. Further arguments are the vendor's include folders.
macro(warpfold_driver kind)
  target_sources(warpfold_runtime PRIVATE drivers/${kind}.cpp)
  target_include_directories(warpfold_runtime SYSTEM PRIVATE ${ARGN})
  string(APPEND driver_declarations "Driver& ${kind}_driver();\n")
  string(APPEND driver_cases "  if (kind == Device::Kind::${kind}) return &${kind}_driver();\n")
endmacro()

warpfold_driver(cpu)
if(WARPFOLD_WITH_CUDA OR WARPFOLD_WITH_NVPTX)
  warpfold_driver(cuda ${WARPFOLD_CUDA_ROOT}/include)
endif()
if(WARPFOLD_WITH_ROCM)
  warpfold_driver(rocm ${WARPFOLD_HIP_INCLUDE})
  set_source_files_properties(drivers/rocm.cpp PROPERTIES COMPILE_DEFINITIONS __HIP_PLATFORM_AMD__)
endif()
if(WARPFOLD_WITH_SPIRV)
  warpfold_driver(opencl ${WARPFOLD_OPENCL_INCLUDE})
endif()

file(CONFIGURE OUTPUT find_driver.cpp CONTENT [[
#include "runtime/driver.h"

namespace warpfold::runtime {

@driver_declarations@
Driver* find_driver(Device::Kind kind) {
@driver_cases@  return nullptr;
}

}  // namespace warpfold::runtime
]] @ONLY)
target_sources(warpfold_runtime PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/find_driver.cpp)
