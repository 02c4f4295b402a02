warpfold_add_tests(ir_tests warpfold)
