warpfold_add_sources(warpfold .)
warpfold_use_llvm_target(SPIRV)

# generator.cpp resets a variable of LLVM's, whose type is in no installed header.
get_target_property(archive LLVMSPIRVCodeGen LOCATION)
execute_process(COMMAND ${CMAKE_NM} --print-size --defined-only ${archive}
                OUTPUT_VARIABLE symbols ERROR_QUIET COMMAND_ERROR_IS_FATAL ANY)
if(symbols MATCHES " ([0-9a-f]+) B _ZN4llvm19SPIRVModuleAnalysis3MAIE")
  set_source_files_properties(generator.cpp TARGET_DIRECTORY warpfold PROPERTIES
                              COMPILE_DEFINITIONS WARPFOLD_ANALYSIS_BYTES=0x${CMAKE_MATCH_1})
endif()
