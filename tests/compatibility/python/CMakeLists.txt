if(WARPFOLD_PYTHON)
  add_test(NAME stored_python_tests WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
           COMMAND ${Python_EXECUTABLE} -B -m pytest -q -p no:cacheprovider)
  set_tests_properties(stored_python_tests PROPERTIES ENVIRONMENT
                       "${test_environment};PYTHONPATH=${PROJECT_BINARY_DIR}/python")
endif()
