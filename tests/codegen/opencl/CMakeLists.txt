if(NOT WARPFOLD_WITH_SPIRV)
  return()
endif()

find_package(OpenCL REQUIRED)
add_library(mock_opencl_loader SHARED mock/loader.cpp)
target_link_libraries(mock_opencl_loader PRIVATE OpenCL::OpenCL ${CMAKE_DL_LIBS})
target_link_options(mock_opencl_loader PRIVATE LINKER:--no-as-needed)
set_target_properties(mock_opencl_loader PROPERTIES LIBRARY_OUTPUT_DIRECTORY mock)

set(WARPFOLD_POCL_ROOT ${PROJECT_BINARY_DIR}/pocl CACHE PATH "Where PoCL 7 is installed")
warpfold_add_tests(opencl_tests warpfold fuzz_generator)
target_compile_definitions(opencl_tests PRIVATE WARPFOLD_FOLDER="${CMAKE_CURRENT_BINARY_DIR}"
                                                WARPFOLD_POCL_ROOT="${WARPFOLD_POCL_ROOT}")
add_dependencies(opencl_tests mock_opencl_loader)
