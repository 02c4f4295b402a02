warpfold_add_tests(onnx_tests warpfold warpfold_onnx_schema)

find_path(WARPFOLD_ONNX_NODE_TESTS test_abs/model.onnx PATH_SUFFIXES share/libonnx-testdata/data/node
          DOC "ONNX's node tests, from the package libonnx-testdata" REQUIRED)
target_compile_definitions(onnx_tests PRIVATE ONNX_NODE_TESTS="${WARPFOLD_ONNX_NODE_TESTS}"
                                              CMAKE_PROGRAM="${CMAKE_COMMAND}"
                                              WARPFOLD_PROGRAM="$<TARGET_FILE:warpfold_program>")
add_dependencies(onnx_tests warpfold_program)
set_source_files_properties(imagenet_test.cpp PROPERTIES COMPILE_DEFINITIONS
                            SIDEWAYS_PHOTO="${CMAKE_CURRENT_SOURCE_DIR}/sideways.jpg")
