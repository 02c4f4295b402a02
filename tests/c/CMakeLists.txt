warpfold_add_tests(c_tests warpfold)
find_path(WARPFOLD_ONNX_NODE_TESTS test_abs/model.onnx PATH_SUFFIXES share/libonnx-testdata/data/node
          REQUIRED)
target_compile_definitions(c_tests PRIVATE NODE_TESTS="${WARPFOLD_ONNX_NODE_TESTS}")
