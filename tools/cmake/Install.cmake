# The CMake package, or the wheel's contents. Everything is found from the library's own folder, so
# the tree can be moved.
include(CMakePackageConfigHelpers)

if(SKBUILD)
  set(CMAKE_INSTALL_LIBDIR warpfold/lib)
  set(CMAKE_INSTALL_BINDIR warpfold/bin)
  set(CMAKE_INSTALL_INCLUDEDIR warpfold/include)
endif()
include(GNUInstallDirs)
set(libraries ${CMAKE_INSTALL_LIBDIR})

file(RELATIVE_PATH to_libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(warpfold PROPERTIES INSTALL_RPATH $ORIGIN)
set_target_properties(warpfold_program PROPERTIES EXPORT_NAME program
                                                  INSTALL_RPATH $ORIGIN/${to_libraries})
set_target_properties(warpfold_runtime PROPERTIES EXPORT_NAME runtime)
install(TARGETS warpfold warpfold_runtime warpfold_program EXPORT warpfold
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/warpfold TYPE INCLUDE)

set(package ${libraries}/cmake/warpfold)
install(EXPORT warpfold NAMESPACE warpfold:: FILE warpfold-targets.cmake DESTINATION ${package})
write_basic_package_version_file(warpfold-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES tools/cmake/warpfold-config.cmake tools/cmake/WarpfoldExport.cmake
              ${PROJECT_BINARY_DIR}/warpfold-config-version.cmake DESTINATION ${package})

# AMD's math library, for hosts without ROCm. NVIDIA's comes with its toolkit or wheels.
if(WARPFOLD_WITH_ROCM AND WARPFOLD_OCML_ROOT)
  file(REAL_PATH ${WARPFOLD_OCML_ROOT}/amdgcn/bitcode/ocml.bc ocml)
  install(FILES ${ocml} DESTINATION ${libraries}/warpfold/amdgcn/bitcode RENAME ocml.bc)
  install(FILES /usr/share/doc/rocm-device-libs/copyright DESTINATION ${libraries}/warpfold/amdgcn
          OPTIONAL)
endif()
