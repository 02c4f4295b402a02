warpfold_add_tests(emulator_tests warpfold)
add_subdirectory(ptx)
add_subdirectory(amdgcn)
