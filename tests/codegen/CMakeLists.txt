warpfold_add_tests(codegen_tests warpfold)
set_source_files_properties(rocm_execution_test.cpp PROPERTIES COMPILE_DEFINITIONS
                            WARPFOLD_ROCM6_ROOT="${PROJECT_BINARY_DIR}/rocm6/lib")

# A file whose name starts with a back end's kind is built only with that back end.
foreach(kind IN LISTS WARPFOLD_BACKENDS)
  string(TOUPPER ${kind} upper)
  if(NOT WARPFOLD_WITH_${upper})
    file(GLOB absent ${kind}_*.cpp)
    set_source_files_properties(${absent} PROPERTIES HEADER_FILE_ONLY ON)
  endif()
endforeach()
if(NOT TARGET warpfold_nvidia)
  set_source_files_properties(nvidia_test.cpp PROPERTIES HEADER_FILE_ONLY ON)
endif()
