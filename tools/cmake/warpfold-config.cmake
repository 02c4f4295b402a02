# Gives warpfold::warpfold, warpfold::runtime, warpfold::program and warpfold_export().
include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_dependency(dlpack)
include(${CMAKE_CURRENT_LIST_DIR}/warpfold-targets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/WarpfoldExport.cmake)
