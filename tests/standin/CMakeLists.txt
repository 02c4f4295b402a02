# Stand-ins for the CUDA driver and the HIP runtime, so that the real launch code runs with no GPU.
if(NOT (WARPFOLD_WITH_CUDA OR WARPFOLD_WITH_NVPTX OR WARPFOLD_WITH_ROCM))
  return()
endif()

find_package(nlohmann_json REQUIRED)
add_library(standin SHARED gpu/binary.cpp gpu/chips.cpp gpu/gpu.cpp gpu/memory.cpp)
target_link_libraries(standin PRIVATE warpfold_internal nlohmann_json::nlohmann_json)
target_compile_options(standin PRIVATE -O0)

warpfold_add_tests(standin_tests warpfold standin)
target_compile_definitions(standin_tests PRIVATE STANDIN="$<TARGET_FILE:standin>")

if(WARPFOLD_WITH_CUDA OR WARPFOLD_WITH_NVPTX)
  target_sources(standin PRIVATE gpu/cuda.cpp)
  target_include_directories(standin SYSTEM PRIVATE ${WARPFOLD_CUDA_ROOT}/include)
endif()
if(WARPFOLD_WITH_ROCM)
  target_sources(standin PRIVATE gpu/hip.cpp)
  target_include_directories(standin SYSTEM PRIVATE ${WARPFOLD_HIP_INCLUDE})
  target_compile_definitions(standin PRIVATE __HIP_PLATFORM_AMD__)
endif()

# With this folder on LD_LIBRARY_PATH, any program finds the stand-ins as its drivers.
set(drivers ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/standin)
file(MAKE_DIRECTORY ${drivers})
foreach(name libcuda.so.1 libamdhip64.so libamdhip64.so.7)
  file(CREATE_LINK ../libstandin.so ${drivers}/${name} SYMBOLIC)
endforeach()
set_target_properties(standin PROPERTIES BUILD_RPATH $ORIGIN/..)

# HIP 6 and 7: the same library with one more function.
add_library(standin_hip6 SHARED gpu/hip6.cpp)
target_link_libraries(standin_hip6 PRIVATE standin warpfold_internal)
add_dependencies(standin_tests standin_hip6)
target_compile_definitions(standin_tests PRIVATE STANDIN_HIP6="$<TARGET_FILE:standin_hip6>")

# The same library, on which the kernels of the manual's engine really run.
add_library(standin_emulating MODULE emulating/emulating.cpp)
target_link_libraries(standin_emulating PRIVATE standin warpfold warpfold_internal)
target_compile_options(standin_emulating PRIVATE -O0)
