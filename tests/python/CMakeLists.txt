# The tests in with_peers/ need PyTorch, Triton and Dask, so only the full run takes them.
if(WARPFOLD_PYTHON)
  add_test(NAME python_tests WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
           COMMAND ${Python_EXECUTABLE} -B -m pytest -q -p no:cacheprovider --ignore with_peers)
  set_tests_properties(python_tests PROPERTIES ENVIRONMENT
                       "${test_environment};PYTHONPATH=${PROJECT_BINARY_DIR}/python")
endif()
