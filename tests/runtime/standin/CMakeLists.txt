# Stand-ins for the CUDA driver and the HIP runtime, so that the real launch code runs with no GPU.
if(NOT (WARPFOLD_WITH_CUDA OR WARPFOLD_WITH_NVPTX OR WARPFOLD_WITH_ROCM))
  return()
endif()

add_library(standin SHARED gpu/binary.cpp gpu/chips.cpp gpu/gpu.cpp gpu/memory.cpp)
target_link_libraries(standin PRIVATE warpfold warpfold_internal)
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

set(targets "")
if(WARPFOLD_WITH_CUDA)
  list(APPEND targets cuda:sm_90)
endif()
if(WARPFOLD_WITH_NVPTX)
  list(APPEND targets nvptx:sm_80)
endif()
if(WARPFOLD_WITH_ROCM)
  list(APPEND targets rocm:gfx942 rocm:gfx1100 rocm:gfx1100,warp=64)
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

# The operator tests, with these as their devices.
find_package(Python3 REQUIRED COMPONENTS Interpreter)
add_test(NAME standin_operator_tests
         COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/operators_test.py
                 ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${targets})
set_tests_properties(standin_operator_tests PROPERTIES ENVIRONMENT
                     "${test_environment};LD_LIBRARY_PATH=${drivers}")

# Kernels from nvcc have grids, shared memory and parameters that ours do not.
if(WARPFOLD_NVCC AND WARPFOLD_WITH_CUDA)
  add_test(NAME standin_foreign_tests COMMAND foreign_tests --gtest_filter=*cuda_device)
  set_tests_properties(standin_foreign_tests PROPERTIES ENVIRONMENT LD_LIBRARY_PATH=${drivers}
                       FAIL_REGULAR_EXPRESSION "SKIPPED;Running 0 tests")
endif()

# A process opens a driver once, so these cannot share one with the other Python tests.
if(WARPFOLD_PYTHON)
  add_test(NAME standin_python_tests WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/python
           COMMAND ${Python_EXECUTABLE} -B -m pytest -q -p no:cacheprovider)
  set(variables PYTHONPATH=${PROJECT_BINARY_DIR}/python LD_LIBRARY_PATH=${drivers}
                WARPFOLD_PROGRAM=$<TARGET_FILE:warpfold_program>)
  set_tests_properties(standin_python_tests PROPERTIES ENVIRONMENT
                       "${test_environment};${variables}")
endif()
