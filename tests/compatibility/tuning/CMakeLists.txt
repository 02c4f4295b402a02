warpfold_add_tests(stored_tuning_tests warpfold)
target_compile_definitions(stored_tuning_tests PRIVATE
                           RECORDS="${CMAKE_CURRENT_SOURCE_DIR}/../samples/tuning.txt")
