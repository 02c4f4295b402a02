if(NOT WARPFOLD_WITH_CUDA OR NOT WARPFOLD_WITH_NVPTX)
  return()
endif()

# The tests copy these into toolkits of their own.
add_library(mock_nvrtc SHARED mock/nvrtc.cpp)
target_include_directories(mock_nvrtc SYSTEM PRIVATE ${WARPFOLD_CUDA_ROOT}/include)
target_link_libraries(mock_nvrtc PRIVATE ${CMAKE_DL_LIBS})
set(mocks mock_nvrtc)
foreach(version 12.6 13.0)
  add_library(mock_builtins_${version} SHARED mock/builtins.cpp)
  set_target_properties(mock_builtins_${version} PROPERTIES
                        OUTPUT_NAME nvrtc-builtins SUFFIX .so.${version})
  list(APPEND mocks mock_builtins_${version})
endforeach()
set_target_properties(${mocks} PROPERTIES LIBRARY_OUTPUT_DIRECTORY mock)

warpfold_add_tests(toolkit_tests warpfold)
target_compile_definitions(toolkit_tests PRIVATE WARPFOLD_FOLDER="${CMAKE_CURRENT_BINARY_DIR}")
add_dependencies(toolkit_tests ${mocks})
