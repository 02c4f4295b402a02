# The runtime: all that running a plan needs, with no IR and no LLVM.
add_library(warpfold_runtime STATIC)
warpfold_add_sources(warpfold_runtime . arrays cpu exported models)
add_library(warpfold::runtime ALIAS warpfold_runtime)
# It goes into other people's programs, C ones too, and brings no library of its own along.
target_link_libraries(warpfold_runtime PUBLIC dlpack::dlpack Threads::Threads ${CMAKE_DL_LIBS}
                      INTERFACE stdc++ m PRIVATE $<BUILD_INTERFACE:fmt::fmt-header-only>)
target_include_directories(warpfold_runtime PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                           PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(warpfold_runtime PRIVATE -ffunction-sections -fdata-sections)
# Exporting looks for it beside the compiler.
set_target_properties(warpfold_runtime PROPERTIES
                      ARCHIVE_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})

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
